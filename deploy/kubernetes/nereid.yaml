# An example that has not been run on a cluster. A test checks that its ports, paths, flags and
# metric exist. See docs/production.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nereid
spec:
  selector:
    matchLabels: {app: nereid}
  template:
    metadata:
      labels: {app: nereid}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
        prometheus.io/path: /metrics
    spec:
      # A Service called nereid-api would otherwise set NEREID_API_PORT to a URL.
      enableServiceLinks: false
      # The pause before stopping, --drain-seconds, and 15 seconds for the parts to exit.
      terminationGracePeriodSeconds: 90
      # The pod's own first process then reaps an engine that has lost its parent.
      shareProcessNamespace: true
      containers:
        - name: nereid
          image: nereid:0.1.0  # built from the Dockerfile, and pushed where the cluster can pull it
          command: [nereid, serve]
          args:
            - --model=HuggingFaceTB/SmolLM2-360M-Instruct
            - --device=cuda
            - --max-batch-size=128  # which keda.yaml counts on; the default follows the card
            - --host=0.0.0.0
            - --drain-seconds=60
          env:
            - name: NEREID_API_KEY
              valueFrom:
                secretKeyRef: {name: nereid, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
            - {name: api, containerPort: 9000}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          # Up to 45 minutes for the download and the warm-up.
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            failureThreshold: 540
          readinessProbe:
            httpGet: {path: /health, port: api}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 1
          # Slower than `nereid serve`, which restarts a stalled Triton without loading the model.
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 20
            timeoutSeconds: 5
            failureThreshold: 15
          lifecycle:
            # Requests keep coming until every node has heard that the pod is leaving.
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: models, mountPath: /models}
      volumes:
        # Triton's Python backend passes tensors through it, and the default is 64 MB.
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
        - name: models
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: nereid
spec:
  selector: {app: nereid}
  # The metrics ask for no key, so they are left out.
  ports:
    - {name: api, port: 9000, targetPort: api}
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc}
---
# Needs an adapter that offers Prometheus's series as pod metrics, such as prometheus-adapter.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: nereid
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: nereid}
  minReplicas: 1
  maxReplicas: 4
  metrics:
    - type: Pods
      pods:
        metric: {name: nereid_requests_waiting}
        target: {type: AverageValue, averageValue: "8"}
  behavior:
    # An empty queue does not show that a pod is spare, and a new one takes minutes.
    scaleDown:
      stabilizationWindowSeconds: 900
      policies:
        - {type: Pods, value: 1, periodSeconds: 600}
