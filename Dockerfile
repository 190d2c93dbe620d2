# Any image with Python 3.11 or newer and pip. One that already holds PyTorch keeps its own.
ARG BASE_IMAGE=python:3.11-slim
FROM ${BASE_IMAGE}

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1

# PyTorch's CPU build, since the default one brings gigabytes of CUDA libraries.
RUN python -m pip install --index-url https://download.pytorch.org/whl/cpu torch

COPY . /src
RUN python -m pip install /src

WORKDIR /app
COPY paramserver/demo/train.py .
EXPOSE 5555
CMD ["paramserver", "demo"]
