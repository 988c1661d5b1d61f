ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:26.07-py3

FROM ${TRITON_IMAGE} AS wheel
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev libpython3-dev
COPY . /source
RUN python3 -m pip wheel --no-deps --wheel-dir /wheel /source

FROM ${TRITON_IMAGE}
ENV PIP_BREAK_SYSTEM_PACKAGES=1 PIP_NO_CACHE_DIR=1
RUN python3 -m pip install torch==2.13.0
# The image has its own Triton, so the extra is not server. The import fails the build
# if the kernels did not compile.
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    python3 -m pip install "$(ls /wheel/*.whl)[backend,gateway]" \
    && python3 -c "import nereid.ops.cpu._kernels"

ENV HF_HOME=/models NEREID_HOST=0.0.0.0
EXPOSE 8000 8001 8002 9000
CMD ["nereid", "serve"]
