# From the checkout's root: docker build -f deploy/Dockerfile -t kvstore:0.2.0 .
# `--build-arg EXTRAS=ucx` adds extras. `--target vllm` makes vLLM's image with the connector.
ARG VLLM_IMAGE=vllm/vllm-openai:v0.32.0

FROM python:3.11-bookworm AS wheel
WORKDIR /src
COPY . /src
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .

FROM ${VLLM_IMAGE} AS vllm
ARG EXTRAS=
COPY --from=wheel /wheel /wheel
RUN python3 -m pip install --no-cache-dir "$(echo /wheel/*.whl)${EXTRAS:+[$EXTRAS]}"

FROM python:3.11-slim-bookworm AS kvstore
ARG EXTRAS=
COPY --from=wheel /wheel /wheel
# The ucx extra would bring torch and CUDA, so the next step takes its place.
RUN extras="$(echo "router,$EXTRAS" | sed -E 's/,ucx\b//; s/,$//')" \
    && python3 -m venv --without-pip /opt/kvstore \
    && python3 -m pip --python /opt/kvstore/bin/python3 install --no-cache-dir \
        --only-binary :all: "$(echo /wheel/*.whl)[$extras]" \
    && install -d -m 1777 /data
# NIXL's own libibverbs drives only Mellanox's cards, because Debian's drivers register with Debian's
# copy. So NIXL's copies become links to Debian's. Its nixl_ep package is an extension of torch.
RUN case ",$EXTRAS," in *,ucx,*) ;; *) exit 0 ;; esac \
    && apt-get update \
    && apt-get install --yes --no-install-recommends ibverbs-providers \
    && rm -r /var/lib/apt/lists/* \
    && python3 -m pip --python /opt/kvstore/bin/python3 install --no-cache-dir \
        --only-binary :all: --no-deps nixl-cu12==1.5.1 \
    && cd /opt/kvstore/lib/python3.11/site-packages \
    && rm -r nixl_ep_cu12 \
    && ln -sf "/usr/lib/$(uname -m)-linux-gnu/libibverbs.so.1" nixl_cu12.libs/libibverbs-* \
    && ln -sf "/usr/lib/$(uname -m)-linux-gnu/libmlx5.so.1" nixl_cu12.libs/libmlx5-*
ENV PATH=/opt/kvstore/bin:$PATH \
    KVSTORE_LISTEN=0.0.0.0:7400 \
    KVSTORE_FRAMES_PORT=7401 \
    KVSTORE_METRICS=0.0.0.0:9400
USER 10001:10001
EXPOSE 7400 7401 9400
ENTRYPOINT ["kvstore"]
CMD ["serve"]
