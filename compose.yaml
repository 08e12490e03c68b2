# On a CPU:   DRIVE=/srv/drive docker compose up --detach --build
# On a card:  DRIVE=/srv/drive docker compose -f compose.yaml -f deploy/compose.cuda.yaml up --detach --build

services:
  ragserve:
    build: .
    environment:
      RAGSERVE_MODEL: HuggingFaceTB/SmolLM2-1.7B-Instruct-GGUF:Q4_K_M
      RAGSERVE_RAM: 4GiB
      RAGSERVE_DOCS: /drive
      RAGSERVE_WATCH: "true"
      # RAGSERVE_ALLOWED_HOSTS: rag.example.com  # Any name that colleagues type. Addresses need none.
    ports:
      - "8000:8000"
    volumes:
      - ${DRIVE:-/srv/drive}:/drive:ro
      - data:/data
      - models:/models
    # group_add: ["100"]  # The number of a group that may read the drive, unless everyone may.
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    init: true
    restart: unless-stopped
    stop_grace_period: 150s  # Longer than the two minutes that ragserve gives requests in flight.

volumes:
  data:
  models:
