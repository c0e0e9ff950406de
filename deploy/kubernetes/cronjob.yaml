# Runs the files that are new in a bucket folder, every hour, in one pod with one GPU.
# Set the image, the bucket, and the service account's access to it (see the RayJobs).
apiVersion: v1
kind: ServiceAccount
metadata:
  name: batchgen-hourly
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: batchgen-hourly
data:
  job.yaml: |
    name: hourly
    input: s3://acme/incoming/
    model: meta-llama/Llama-3.1-8B-Instruct
    request:
      params: {temperature: 0, max_tokens: 256}
    engine:
      args: {max_model_len: 8192}
    output: s3://acme/answers/
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: batchgen-hourly
spec:
  schedule: "0 * * * *"
  # An overlap would be safe, but would hold a GPU only to exit with code 4.
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 3
      podFailurePolicy:
        rules:
          # An eviction is not a failed try.
          - action: Ignore
            onPodConditions: [{type: DisruptionTarget, status: "True"}]
          # Another try would end the same way.
          - action: FailJob
            onExitCodes: {containerName: batchgen, operator: In, values: [2, 3]}
      template:
        spec:
          restartPolicy: Never
          serviceAccountName: batchgen-hourly
          securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
          terminationGracePeriodSeconds: 60
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: batchgen
              image: registry.example.com/batchgen:0.1.0
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              command: [batchgen, submit, /etc/batchgen/job.yaml]
              env:
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: hugging-face, key: token}
              resources:
                limits: {cpu: "6", memory: 28Gi, ephemeral-storage: 40Gi, nvidia.com/gpu: 1}
              volumeMounts:
                - {name: job, mountPath: /etc/batchgen, readOnly: true}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: job
              configMap: {name: batchgen-hourly}
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 12Gi}
