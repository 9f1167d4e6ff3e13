# One file for three images, chosen by VARIANT: cpu, vulkan or cuda. scripts/build-image builds it.
# By hand, add `--format docker`: the OCI format has no place for a health check.
#
# Debian keeps only the newest version of a package, so a pinned one would soon stop the build.
# hadolint global ignore=DL3008

ARG BASE=docker.io/library/debian:trixie-slim
ARG CUDA_TOOLKIT=docker.io/nvidia/cuda:13.0.2-devel-ubuntu24.04
ARG VARIANT=cpu


FROM ${BASE} AS python
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libseccomp2 python3 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*


# Cuts llama-cpp-python's entry out of the lock file, so that no other change to it recompiles.
FROM python AS pin
COPY uv.lock /
RUN python3 -c "import tomllib; \
packages = tomllib.load(open('/uv.lock', 'rb'))['package']; \
[archive] = [each['sdist'] for each in packages if each['name'] == 'llama-cpp-python']; \
print(archive['url'], archive['hash'].removeprefix('sha256:'))" > /pin


FROM python AS source
RUN apt-get update \
    && apt-get install -y --no-install-recommends ccache cmake curl g++ ninja-build \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY --from=pin /pin /pin
# The optional secret lends the host's authorities to a download and stays out of the image.
RUN --mount=type=secret,id=authorities,target=/etc/ssl/certs/ca-certificates.crt \
    read -r url digest < /pin \
    && curl --fail --silent --show-error --location --retry 3 --output archive "$url" \
    && echo "$digest  archive" > digest \
    && sha256sum --check digest \
    && tar --extract --gzip --no-same-owner --strip-components=1 --file archive \
    && rm archive digest
# llama.cpp is built directly: the wheel's own build adds a large library that the engine never
# calls. Each processor generation and each kind of GPU becomes a module, chosen at run time.
COPY scripts/lib/llama.cmake /
RUN cmake -S vendor/llama.cpp -B /build -G Ninja -DCMAKE_PROJECT_llama.cpp_INCLUDE=/llama.cmake \
    -DCMAKE_BUILD_TYPE=Release -DCMAKE_BUILD_RPATH_USE_ORIGIN=ON -DCMAKE_SHARED_LINKER_FLAGS=-s \
    -DCMAKE_MODULE_LINKER_FLAGS=-s \
    -DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON -DGGML_CPU_ALL_VARIANTS=ON \
    -DLLAMA_BUILD_MTMD=ON -DLLAMA_BUILD_APP=OFF -DLLAMA_OPENSSL=OFF


FROM source AS llama
RUN --mount=type=cache,target=/root/.cache/ccache \
    cmake --build /build --parallel "$(nproc)" --target llama mtmd


FROM source AS vulkan-module
RUN apt-get update \
    && apt-get install -y --no-install-recommends glslc libvulkan-dev spirv-headers \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=type=cache,target=/root/.cache/ccache \
    cmake /build -DGGML_VULKAN=ON \
    && cmake --build /build --parallel "$(nproc)" --target ggml-vulkan


FROM ${CUDA_TOOLKIT} AS cuda-toolkit


FROM source AS cuda-module
# Machine code for every generation. A worker cannot write the driver's cache, so it would
# translate portable code again at each load; that is left for GPUs newer than these.
ARG CUDA_ARCHITECTURES="75-real;80-real;86-real;89-real;90;120a-real"
COPY --from=cuda-toolkit /usr/local/cuda-13.0 /usr/local/cuda
RUN --mount=type=cache,target=/root/.cache/ccache \
    cmake /build -DGGML_CUDA=ON -DGGML_CUDA_NCCL=OFF -DCMAKE_CUDA_COMPILER=/usr/local/cuda/bin/nvcc \
    -DCMAKE_CUDA_ARCHITECTURES="$CUDA_ARCHITECTURES" \
    && cmake --build /build --parallel "$(nproc)" --target ggml-cuda \
    && mkdir /module \
    && cp /build/bin/libggml-cuda.so /usr/local/cuda/lib64/libcudart.so.13 \
    /usr/local/cuda/lib64/libcublas.so.13 /usr/local/cuda/lib64/libcublasLt.so.13 /module


FROM python AS installer
ENV SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt
RUN --mount=type=secret,id=authorities,target=/etc/ssl/certs/ca-certificates.crt \
    apt-get update \
    && apt-get install -y --no-install-recommends python3-pip \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir --break-system-packages uv==0.14.0
ENV UV_PROJECT_ENVIRONMENT=/opt/lmsp UV_COMPILE_BYTECODE=1 UV_LINK_MODE=copy
WORKDIR /project


FROM installer AS packages
COPY pyproject.toml uv.lock ./
# Without CMake, llama-cpp-python installs its bindings alone.
RUN --mount=type=secret,id=authorities,target=/etc/ssl/certs/ca-certificates.crt \
    --mount=type=cache,target=/root/.cache/uv \
    SKBUILD_WHEEL_CMAKE=false uv sync --locked --extra engine --no-dev --no-install-project \
    && ln -s /usr/local/lib/llama "$(echo /opt/lmsp/lib/*/site-packages/llama_cpp)/lib" \
    && find /opt/lmsp/lib/*/site-packages/numpy -name tests -prune -exec rm -r {} +


FROM packages AS application
COPY . .
RUN --mount=type=secret,id=authorities,target=/etc/ssl/certs/ca-certificates.crt \
    --mount=type=cache,target=/root/.cache/uv \
    uv pip install --python /opt/lmsp --prefix /application --no-deps .


FROM python AS system-cpu
ENV DEVICE=cpu


FROM python AS system-vulkan
ENV DEVICE=gpu
RUN apt-get update \
    && apt-get install -y --no-install-recommends libvulkan1 mesa-vulkan-drivers \
    && rm -rf /var/lib/apt/lists/*
COPY --from=vulkan-module /build/bin/libggml-vulkan.so /usr/local/lib/llama/gpu/


FROM python AS system-cuda
ENV DEVICE=gpu
COPY --from=cuda-module /module /usr/local/lib/llama/gpu


# hadolint takes this stage for an image without a tag.
# hadolint ignore=DL3006
FROM system-${VARIANT} AS system
COPY --from=llama /build/bin /usr/local/lib/llama
COPY --from=llama /source/vendor/llama.cpp/LICENSE /usr/share/doc/llama.cpp/copyright
# dpkg's list of what is installed stays, for vulnerability scanners. So do the licences.
RUN useradd --uid 10001 --user-group --no-log-init --home-dir /tmp --shell /usr/sbin/nologin lmsp \
    && install -d -o lmsp -g lmsp -m 700 /var/lib/lmsp/state /var/lib/lmsp/models /var/lib/lmsp/key \
    && install -D -m 644 /dev/null /etc/lmsp/lmsp.toml \
    && printf '%s\n' 'state_dir = "/var/lib/lmsp/state"' 'models_dir = "/var/lib/lmsp/models"' \
    'key_file = "/var/lib/lmsp/key/store.key"' "engine.device = '$DEVICE'" > /etc/lmsp-defaults.toml \
    && rm -rf /usr/bin/apt* /usr/bin/dpkg* /usr/sbin/dpkg* /usr/lib/apt /usr/lib/*/libapt* /etc/apt \
    /usr/lib/dpkg /usr/libexec/dpkg /usr/bin/deb* /etc/cron.daily \
    /usr/bin/perl* /usr/lib/*/perl-base /usr/share/perl5 /usr/lib/*/gconv /usr/share/info \
    /usr/share/locale /usr/share/man /var/cache/* /var/lib/apt /var/lib/dpkg/info /var/log/* \
    && find /usr/share/doc ! -type d ! -name copyright -delete \
    && find / -xdev -type f -perm /6000 -delete


# From scratch, so that what was deleted above is in no layer. There is no VOLUME: an anonymous one
# would hide from the service that its key is about to vanish.
FROM scratch
# hadolint ignore=DL3067
COPY --from=system / /
COPY --from=packages /opt/lmsp /opt/lmsp
LABEL org.opencontainers.image.title="lmsp-appliance" \
    org.opencontainers.image.description="A sealed box that serves language models" \
    org.opencontainers.image.licenses="MIT"
ENV PATH=/opt/lmsp/bin:/usr/bin:/usr/sbin LANG=C.UTF-8 \
    LMSP_CONFIG=/etc/lmsp/lmsp.toml LMSP_DEFAULTS=/etc/lmsp-defaults.toml
USER 10001:10001
HEALTHCHECK --interval=30s --timeout=10s --start-period=60s \
    CMD ["python", "-m", "appliance.cli.supervise.health", "/var/lib/lmsp/state/run/admin.sock"]
ENTRYPOINT ["lmsp"]
CMD ["start"]
COPY --from=application /application /opt/lmsp
