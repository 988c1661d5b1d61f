# Sends a Gateway's traffic to the InferencePool of endpoint-picker.values.yaml. See docs/fleet.md.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: nereid
spec:
  gatewayClassName: istio  # or any other class that has the inference extension
  listeners:
    - {name: http, port: 80, protocol: HTTP}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: nereid
spec:
  parentRefs:
    - name: nereid
  rules:
    # Only the API, so that /metrics stays inside the cluster.
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: nereid-pool}
      timeouts:
        request: 0s  # none, since a long reply streams for minutes
