# Any image with Python 3.11 or newer and pip. One that already holds PyTorch keeps its own.
ARG BASE_IMAGE=python:3.11-slim
FROM ${BASE_IMAGE}

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1

# The default build of PyTorch brings gigabytes of CUDA libraries. Name the index of its CPU builds to leave them out.
ARG TORCH_INDEX
RUN python -m pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch

COPY . /src
RUN python -m pip install /src

WORKDIR /app
COPY paramserver/demo/train.py .
EXPOSE 5555
CMD ["paramserver", "demo"]
