# Serves a model on four GPUs. docs/deploying.md has the commands for one and for eight.
#   REDLINE_API_KEY=... docker compose up
services:
  redline:
    build: .
    command: >-
      redline serve nvidia/Qwen3.5-397B-A17B-NVFP4 --tp 4 --kv-cache-dtype fp8 --host 0.0.0.0
    environment:
      # Redline reads its key from vLLM's variable, which keeps it out of the process list.
      VLLM_API_KEY: ${REDLINE_API_KEY:?set it to the key that clients must send}
      HF_TOKEN: ${HF_TOKEN:-}
    ports:
      - 127.0.0.1:30000:30000 # remove the address to let other machines connect
    volumes:
      - home:/home/redline
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
    shm_size: 2g # NCCL needs more than Docker's 64 MB where GPUs have no peer access
    ulimits:
      memlock: -1 # for NCCL's pinned buffers
      nofile: 65536 # each stream is a socket
    init: true # reaps the engine's and the ranks' processes
    stop_grace_period: 90s # longer than --drain-timeout
    restart: on-failure:5
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - import httpx; httpx.get("http://127.0.0.1:30000/health", trust_env=False).raise_for_status()
      start_period: 3h # the first start downloads the model
      interval: 30s

volumes:
  home:
