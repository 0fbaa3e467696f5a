# An autoscaling cluster of EC2 machines, for Ray's launcher. Set the image, its registry, the region and the roles.
#   pip install ".[aws]"  # in raycap's folder: `ray up` needs boto3
#   ray get-auth-token --generate; ray up cluster/aws.yaml; ray dashboard cluster/aws.yaml
cluster_name: raycap
# `ray up` copies this machine's token to the nodes.
auth_mode: token
max_workers: 6
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

docker:
  image: 000000000000.dkr.ecr.us-west-2.amazonaws.com/raycap:0.1.0
  container_name: raycap
  # The launcher copies files into the container as root, and the image has no sudo to hand them over.
  run_options: ["--user root", "--ulimit nofile=65536:65536"]

# Each machine signs in to the image's registry with its role, before it pulls. A public image needs none of this.
initialization_commands:
  - >-
    aws ecr get-login-password --region us-west-2
    | docker login --username AWS --password-stdin 000000000000.dkr.ecr.us-west-2.amazonaws.com

# Each ImageId must have Docker, the AWS CLI, NVIDIA's container toolkit and a driver for CUDA 13.
# Make both instance profiles first. The launcher would give a role only to the head, and one that cannot pass another on.
#   raycap-worker: s3:ListBucket, GetObject, PutObject, DeleteObject and AbortMultipartUpload on your buckets,
#     and AmazonEC2ContainerRegistryReadOnly
#   raycap-head: the same, AmazonEC2FullAccess, and iam:PassRole on the workers' role
head_node_type: head
available_node_types:
  head:
    # The head runs the drivers, and no step's workers.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      IamInstanceProfile: {Name: raycap-head}
      ImageId: &ami ami-00000000000000000
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, Encrypted: true}}
  cpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16}
    node_config:
      InstanceType: c6i.4xlarge
      IamInstanceProfile: &role {Name: raycap-worker}
      ImageId: *ami
      BlockDeviceMappings: *disk
      # A lost node costs only its shards in flight.
      InstanceMarketOptions: {MarketType: spot}
  gpu:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g6e.12xlarge
      IamInstanceProfile: *role
      ImageId: *ami
      BlockDeviceMappings: *disk

# The image has everything, and the launcher's own commands would install another Ray.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# The launcher runs these again on each `ray up`, in a container that holds no other Ray.
head_start_ray_commands:
  - ray stop
  # The dashboard listens on loopback, and `ray dashboard` tunnels to it over SSH.
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
