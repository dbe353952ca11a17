global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: ccformer
    static_configs:
      - targets: [ccformer-1:8000, ccformer-2:8000]
