# A 70B model on spot H100s on GKE: eight GPUs to a replica, and up to four replicas.
# Set the image, the bucket and the Google service account.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: batchgen
  annotations:
    iam.gke.io/gcp-service-account: batchgen@acme.iam.gserviceaccount.com
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: batchgen-70b
data:
  job.yaml: |
    name: llama-70b
    input: gs://acme/prompts/
    model: meta-llama/Llama-3.1-70B-Instruct
    request:
      params: {temperature: 0, max_tokens: 512}
    engine:
      replicas: {min: 1, max: 4}
      tensor_parallel_size: 8
      accelerator_type: H100
      args: {max_model_len: 8192}
    limits: {max_gpu_hours: 256, max_failed_records: 1000}
    output: gs://acme/answers/
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: batchgen-70b
spec:
  entrypoint: python -m batchgen submit /etc/batchgen/job.yaml
  # Each retry gets a new cluster, and resumes from the bucket.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  # This pod hands the entrypoint to the head. A `restricted` namespace refuses KubeRay's default one.
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: submitter
          image: registry.example.com/batchgen:0.1.0
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          resources:
            requests: {cpu: 500m, memory: 200Mi}
            limits: {cpu: "1", memory: 1Gi}
  rayClusterSpec:
    rayVersion: "2.61.0"
    # Ray's head does not start without a token. KubeRay 1.5.1 or later makes one for every pod.
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    # KubeRay adds the autoscaler to the head's pod, as a second container.
    autoscalerOptions:
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
    headGroupSpec:
      rayStartParams: {num-gpus: "0"}
      template:
        spec:
          serviceAccountName: batchgen
          securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
          # The driver runs here, so not on a spot node.
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                  - matchExpressions:
                      - {key: cloud.google.com/gke-spot, operator: DoesNotExist}
          containers:
            - name: head
              image: registry.example.com/batchgen:0.1.0
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              env:
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: hugging-face, key: token}
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: job, mountPath: /etc/batchgen, readOnly: true}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: job
              configMap: {name: batchgen-70b}
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 6Gi}
    workerGroupSpecs:
      - groupName: spot-h100
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams:
          # With no node running, the autoscaler knows the type of GPU only from this.
          resources: '"{\"accelerator_type:H100\": 1}"'
        template:
          spec:
            serviceAccountName: batchgen
            securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
            nodeSelector:
              cloud.google.com/gke-spot: "true"
              cloud.google.com/gke-accelerator: nvidia-h100-80gb
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
              - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: registry.example.com/batchgen:0.1.0
                securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
                env:
                  - name: HF_TOKEN
                    valueFrom:
                      secretKeyRef: {name: hugging-face, key: token}
                resources:
                  # The weights take 141 GB of the disk.
                  limits: {cpu: "32", memory: 256Gi, ephemeral-storage: 200Gi, nvidia.com/gpu: 8}
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
                  - {name: cache, mountPath: /home/vllm/.cache}
            volumes:
              # Tensor parallelism and Ray's object store need more than the default 64 MB.
              - name: shm
                emptyDir: {medium: Memory, sizeLimit: 96Gi}
              - name: cache
                emptyDir: {}
