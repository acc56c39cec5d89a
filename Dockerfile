# torch's wheels bring CUDA's libraries and NVRTC, and the host's driver is mounted at run time, so
# the image needs no CUDA toolkit. docs/deploying.md says how to run it.
FROM debian:bookworm-slim

RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/redline \
    && useradd --create-home --uid 1000 redline
ENV PATH=/opt/redline/bin:$PATH

# torch has its own layer, so that a new Redline does not download it again.
ARG TORCH=torch==2.13.0
RUN pip install --no-cache-dir "$TORCH"

COPY pyproject.toml README.md /tmp/redline/
COPY src /tmp/redline/src
RUN pip install --no-cache-dir /tmp/redline && rm -rf /tmp/redline

# The home folder keeps the models, the compiled kernels and the tuned tiles.
USER redline
WORKDIR /home/redline
VOLUME /home/redline
EXPOSE 30000
CMD ["redline", "--help"]
