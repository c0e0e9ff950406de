FROM vllm/vllm-openai:v0.35.0

# KubeRay's health probes call wget. On a GPU, Triton compiles C against Python's headers, which
# come with the base image's Python. The build fails below if either is missing.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends "wget=1.*" "gcc=4:*" "libc6-dev=2.*" \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/batchgen
COPY pyproject.toml README.md ./
COPY requirements/gpu.txt ./requirements/
COPY batchgen ./batchgen

# The pins were resolved together with this vLLM. They are constraints, and the vllm extra is left
# out, so the image keeps its own builds of vLLM, torch and NCCL.
# A Ray job's entrypoint calls `python`, which the base image may lack.
RUN uv pip install --python "$(command -v python3)" --system --no-cache --compile-bytecode \
        --constraints requirements/gpu.txt ".[audio,delta,gcs,iceberg,office,serve,tokenizer]" \
    && { command -v python || ln -s "$(command -v python3)" /usr/local/bin/python; } \
    && python -m batchgen --version \
    && python -c "from batchgen.preflight.node import missing_build_tools as m; assert not m(), m()" \
    && ray --version

# torch asks for the name of the user, which an id given with --user does not have.
ENV HOME=/home/vllm \
    USER=vllm \
    RAY_USAGE_STATS_ENABLED=0 \
    VLLM_NO_USAGE_STATS=1 \
    HF_HUB_DISABLE_TELEMETRY=1

# The base image's `vllm` user. Kubernetes can check runAsNonRoot only against a number.
USER 2000:0
WORKDIR /home/vllm

# Without this file, Ray's head asks the cloud metadata addresses for its provider, even with its
# usage reports off.
RUN echo 'provider: {type: local}' > "$HOME/ray_bootstrap_config.yaml"

# The base image's entrypoint starts a server.
ENTRYPOINT []
CMD ["batchgen", "--help"]
