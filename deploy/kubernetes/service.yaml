# Serves OpenAI's Batch API from one pod with one GPU. Everything that it stores is in the bucket.
# Set the image, the bucket, and the service account's access to it (see the RayJobs). Then:
#   kubectl create secret generic batchgen-keys --from-literal=keys=search=KEY1,ads=KEY2
apiVersion: v1
kind: ServiceAccount
metadata:
  name: batchgen-serve
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: batchgen-serve
data:
  llama.yaml: |
    model: meta-llama/Llama-3.1-8B-Instruct
    engine:
      args: {max_model_len: 8192}
      keep_warm_s: 86400  # the pod holds its GPU either way
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: batchgen-serve
spec:
  # A second pod on the same state would be refused.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: batchgen-serve}
  template:
    metadata:
      labels: {app: batchgen-serve}
    spec:
      serviceAccountName: batchgen-serve
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      terminationGracePeriodSeconds: 60
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: batchgen
          image: registry.example.com/batchgen:0.1.0
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          command:
            [batchgen, serve, /etc/batchgen/llama.yaml, --state, "s3://acme/batches/", --host, 0.0.0.0]
          ports: [{name: http, containerPort: 8000}]
          env:
            - name: BATCHGEN_API_KEYS
              valueFrom:
                secretKeyRef: {name: batchgen-keys, key: keys}
            - name: BATCHGEN_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: batchgen-keys, key: admin, optional: true}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hugging-face, key: token}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            # Each upload and each result passes through the pod's disk.
            limits: {cpu: "6", memory: 28Gi, ephemeral-storage: 80Gi, nvidia.com/gpu: 1}
          volumeMounts:
            - {name: models, mountPath: /etc/batchgen, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          configMap: {name: batchgen-serve}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 12Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: batchgen-serve
spec:
  selector: {app: batchgen-serve}
  ports: [{name: http, port: 80, targetPort: http}]
