global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

# The alert rules select these scrape jobs by `job_name`.
scrape_configs:
  - job_name: featurestream-worker
    # The service name resolves to one A record per worker replica.
    dns_sd_configs:
      - names: [worker]
        type: A
        port: 9464
        refresh_interval: 10s

  - job_name: featurestream-ingest
    static_configs:
      - targets: ["ingest-sensors:9465", "ingest-logs:9465"]
