# One job on a cluster of its own, which goes when the job ends. KubeRay 1.6 or later.
# Set the image and the two addresses. Credentials come from the pods' identity, or from a Secret:
#   kubectl create secret generic raycap-secrets --from-env-file=FILE
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raycap-instructblip
spec:
  entrypoint: >-
    raycap run /opt/raycap/jobs/instructblip.yaml
    --data s3://my-bucket/rocov2 --out s3://my-bucket/runs/instructblip
  # A retry builds a new cluster, and resumes from what the store holds.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        # The head runs the driver, and no step's workers.
        num-cpus: "0"
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: ray-head
              image: &image registry.example.com/raycap:0.1.0
              envFrom: &secrets
                - secretRef: {name: raycap-secrets, optional: true}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            containers:
              - name: ray-worker
                image: *image
                envFrom: *secrets
                resources:
                  requests: {cpu: "16", memory: 32Gi}
                  limits: {cpu: "16", memory: 32Gi}
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                envFrom: *secrets
                resources:
                  requests: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "4"}
                  limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "4"}
