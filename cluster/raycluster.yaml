# A standing cluster for `raycap submit`, on KubeRay 1.6 or later. It idles at one small head.
# Set the image, then see docs/clusters.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: raycap
spec:
  rayVersion: "2.61.0"
  # KubeRay makes the Secret `raycap`, with the key auth_token.
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300
  headGroupSpec:
    # Reached by `kubectl port-forward`. There is no ingress.
    serviceType: ClusterIP
    rayStartParams:
      # The head runs the drivers, and no step's workers.
      num-cpus: "0"
    template:
      spec:
        restartPolicy: Never
        containers:
          - name: ray-head
            image: &image registry.example.com/raycap:0.1.0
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
              resources:
                requests: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "4"}
                limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "4"}
