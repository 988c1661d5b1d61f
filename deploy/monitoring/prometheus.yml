global:
  scrape_interval: 5s

scrape_configs:
  - job_name: nereid
    static_configs:
      - targets: ["nereid:8002"]
