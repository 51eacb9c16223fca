listen: [127.0.0.1, 127.0.0.2]
volumes:
  - {name: renamed, source: first.img, target: "iqn.2026-01.test:disk"}
  - {source: dropped.img}
