# Values for the Helm chart llm-d-router-gateway, which makes an InferencePool over the pods of
# nereid.yaml and runs its endpoint picker. See docs/fleet.md.
router:
  modelServers:
    matchLabels: {app: nereid}
    targetPorts:
      - number: 9000
    targetPortNumber: 9000  # for GKE's health check
  epp:
    pluginsConfigFile: nereid.yaml
    pluginsCustomConfig:
      nereid.yaml: |
        apiVersion: llm-d.ai/v1alpha1
        kind: EndpointPickerConfig
        plugins:
          - type: metrics-data-source
            parameters: {scheme: http, port: 8002, path: /metrics}  # which asks for no key
          - type: core-metrics-extractor
            parameters:
              defaultEngine: nereid
              engineConfigs:
                - name: nereid
                  queuedRequestsSpec: nereid_requests_waiting
                  runningRequestsSpec: nereid_requests_running
                  kvUsageSpec: nereid_kv_usage_ratio
                  cacheBlockSizeSpec: nereid_kv_block_tokens
                  cacheNumBlocksSpec: nereid_kv_blocks
                  loraSpec: nereid_lora_requests_info
          - type: queue-scorer
          - type: kv-cache-utilization-scorer
          - type: prefix-cache-scorer
          - type: lora-affinity-scorer
        schedulingProfiles:
          - name: default
            plugins:
              - {pluginRef: prefix-cache-scorer, weight: 3}
              - {pluginRef: queue-scorer, weight: 2}
              - {pluginRef: kv-cache-utilization-scorer, weight: 2}
              - {pluginRef: lora-affinity-scorer, weight: 1}
