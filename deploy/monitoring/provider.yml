apiVersion: 1

providers:
  - name: nereid
    type: file
    options:
      path: /etc/grafana/dashboards
