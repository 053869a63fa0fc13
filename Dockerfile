# docker build --build-arg DEVICE=tpu -t IMAGE .      (or gpu, or gpu-cuda12 for drivers before 580)
FROM python:3.12-slim
ARG DEVICE=tpu
WORKDIR /maxloom
COPY requirements.txt .
RUN pip install --no-cache-dir -r requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY MaxText MaxText
COPY configs configs
COPY assets assets
RUN pip install --no-cache-dir -c requirements.txt -e ".[${DEVICE},eval,gcs,hf,quantize,s3,serve,wandb]"
# GKE mounts the GPU driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PYTHONUNBUFFERED=1
CMD ["maxloom", "--help"]
