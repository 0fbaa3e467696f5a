# raycap for NVIDIA GPUs. From the repository's root:
#   docker build -f cluster/Dockerfile -t raycap:0.1.0 .
#
# torch's wheel is built for CUDA 13.0. DeepSpeed compiles its optimizers on first use and wants an nvcc of
# that version, which is why this is the devel image. The hosts need a driver for CUDA 13.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# KubeRay's probes call wget, and Ray's VM launcher calls rsync and ssh.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates openssh-client python3-dev python3-venv rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && echo 'export PATH=/opt/venv/bin:$PATH' >/etc/profile.d/raycap.sh
ENV PATH=/opt/venv/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    HF_HUB_DISABLE_TELEMETRY=1

WORKDIR /opt/raycap
COPY pyproject.toml constraints.txt README.md ./
COPY raycap raycap
COPY jobs jobs

# Both faiss packages install the module `faiss`, so one takes the other's place. faiss-gpu is built for
# CUDA 12 and brings those libraries as wheels of its own, which lie beside torch's.
# The VM launcher's autoscaler needs boto3, at the botocore that s3fs has chosen.
ARG EXTRAS=s3,endpoint,mlflow,wandb
RUN pip install --constraint constraints.txt ".[${EXTRAS}]" \
    && pip freeze | grep '^botocore==' >/tmp/botocore.txt \
    && pip install --constraint /tmp/botocore.txt boto3 \
    && pip uninstall --yes faiss-cpu \
    && pip install --constraint constraints.txt faiss-gpu==1.15.1 \
    && python -c "import torch, faiss; assert torch.version.cuda == '13.0' and hasattr(faiss, 'GpuIndexFlatIP')"

# Ubuntu's own user 1000.
USER ubuntu
WORKDIR /home/ubuntu
