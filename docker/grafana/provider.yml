apiVersion: 1
providers:
  - name: ccformer
    options: {path: /etc/grafana/dashboards}
