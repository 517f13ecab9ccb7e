# megadeep on NVIDIA's PyTorch image, which brings torch, Apex, nvcc and NCCL.
#
#   docker build -t megadeep --build-arg ARCHITECTURES=9.0 .
#   docker run --gpus all --ipc=host --ulimit memlock=-1 -v "$PWD:/workspace" megadeep megadeep train tiny
ARG BASE=nvcr.io/nvidia/pytorch:25.12-py3
FROM ${BASE}

# The image's own list has architectures that few users need, and each one lengthens the build.
ARG ARCHITECTURES="8.0 9.0 10.0+PTX"
COPY . /opt/megadeep
# The constraint makes the build fail where it would change torch or numpy. The last line does where Apex's
# extensions or megadeep's CUDA kernels are missing, which an install alone only warns about.
RUN pip list --format=freeze | grep -E '^(torch|numpy)==' >/tmp/keep.txt \
    && TORCH_CUDA_ARCH_LIST="$ARCHITECTURES" pip install --no-cache-dir --use-pep517 --constraint /tmp/keep.txt \
        "/opt/megadeep[test]" \
    && rm -rf /tmp/keep.txt /opt/megadeep/build \
    && python -c 'import sys, torch, amp_C, fused_layer_norm_cuda, _megadeep_native as native; sys.exit(native.CUDA_MISSING or 0)'

WORKDIR /workspace
