# For a CPU. deploy/compose.cuda.yaml has the build's arguments for an NVIDIA card.
FROM debian:bookworm-slim
ARG MORE_PACKAGES=""
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3-venv $MORE_PACKAGES \
    && rm -rf /var/lib/apt/lists/*
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN python3 -m venv /opt/ragserve && /opt/ragserve/bin/pip install --no-cache-dir --index-url "$TORCH_INDEX" torch

COPY . /usr/src/ragserve
RUN /opt/ragserve/bin/pip install --no-cache-dir /usr/src/ragserve \
    && useradd --uid 10001 --home-dir /models ragserve \
    && install -d -o ragserve -g ragserve /data /models

# With keys_file set, the server refuses everyone until `ragserve key add` has been run.
ENV PATH=/opt/ragserve/bin:$PATH \
    HF_HOME=/models/huggingface \
    XDG_CACHE_HOME=/models \
    RAGSERVE_INDEX=/data/index \
    RAGSERVE_KEYS_FILE=/data/keys.toml \
    RAGSERVE_HOST=0.0.0.0
USER 10001
VOLUME /data /models
EXPOSE 8000
# The first start downloads the models and reads every document.
HEALTHCHECK --start-period=1h \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health', timeout=20)"]
ENTRYPOINT ["ragserve"]
CMD ["serve"]
