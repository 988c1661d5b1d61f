# Scales the Deployment of nereid.yaml, in place of its HorizontalPodAutoscaler. See docs/fleet.md.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: nereid
  annotations:
    # Two autoscalers on one Deployment would fight, so KEDA takes over the one that is there.
    scaledobject.keda.sh/transfer-hpa-ownership: "true"
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: nereid}
  # Not 0: with no pod there is no queue to measure.
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      name: nereid
      behavior:
        # A new pod takes minutes to load and warm up.
        scaleDown:
          stabilizationWindowSeconds: 900
          policies:
            - {type: Pods, value: 1, periodSeconds: 600}
  # Each trigger asks for its sum divided by its threshold, in pods, and the largest wins.
  triggers:
    - type: prometheus
      name: waiting
      metadata:
        serverAddress: &prometheus http://prometheus.monitoring.svc:9090
        query: sum(nereid_requests_waiting{app="nereid"})
        threshold: "8"
    # An empty queue does not show that a pod is spare. These two keep the pods that are busy.
    - type: prometheus
      name: running
      metadata:
        serverAddress: *prometheus
        query: sum(nereid_requests_running{app="nereid"})
        threshold: "96"  # about three quarters of --max-batch-size
    - type: prometheus
      name: kv-usage
      metadata:
        serverAddress: *prometheus
        query: sum(nereid_kv_usage_ratio{app="nereid"})
        threshold: "0.8"
