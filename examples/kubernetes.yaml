# vLLM with kvtier as a sidecar: the cache outlives a restart of the engine's container.
# Native sidecars need Kubernetes 1.29. Build the image from kvtier's source folder:
#   FROM vllm/vllm-openai
#   COPY . /kvtier
#   RUN pip install '/kvtier[valkey]'
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-kvtier
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm-kvtier}
  template:
    metadata:
      labels: {app: vllm-kvtier}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "6880"
    spec:
      enableServiceLinks: false
      volumes:
        # The pool is passed over the socket, so this is all that the containers share.
        - name: socket
          emptyDir: {}
        - name: disk
          emptyDir: {sizeLimit: 520G}
        - name: shm # vLLM's own
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
      initContainers:
        - name: kvtier
          image: YOUR_IMAGE
          restartPolicy: Always
          command: [kvtier, serve]
          args:
            - --socket=/run/kvtier/kvtier.sock
            - --ram=50GB
            - --disk=/var/cache/kvtier
            - --disk-size=500GB
            # For probes and Prometheus. Without a token, only /health and /metrics answer.
            - --http-host=0.0.0.0
            - --http-port=6880
          env:
            # kubectl create secret generic kvtier --from-literal=remote=valkey://:PASSWORD@HOST
            - name: KVTIER_REMOTE
              valueFrom:
                secretKeyRef: {name: kvtier, key: remote, optional: true}
          ports:
            - {name: kvtier, containerPort: 6880}
          startupProbe: # the pool's pages are touched before it answers
            httpGet: {path: /health, port: kvtier}
            periodSeconds: 2
            failureThreshold: 150
          # No readiness probe: the engine serves without its cache.
          livenessProbe:
            httpGet: {path: /health, port: kvtier}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            # The pool is charged to this container. The rest is for the index and for I/O.
            requests: {cpu: "4", memory: 52G}
            limits: {memory: 52G}
          volumeMounts:
            - {name: socket, mountPath: /run/kvtier}
            - {name: disk, mountPath: /var/cache/kvtier}
      containers:
        - name: vllm
          image: YOUR_IMAGE
          command: [vllm, serve]
          args:
            - Qwen/Qwen3-8B
            - --kv-transfer-config
            - >-
              {"kv_connector": "KVTierConnector", "kv_role": "kv_both",
              "kv_connector_module_path": "kvtier.vllm",
              "kv_connector_extra_config": {"socket": "/run/kvtier/kvtier.sock"}}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: socket, mountPath: /run/kvtier}
            - {name: shm, mountPath: /dev/shm}
