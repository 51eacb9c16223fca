listen: [127.0.0.1, 127.0.0.2]
allow:
  - 127.0.0.0/8
  - host: nqn.2026-01.test:other
subsystems:
  - nqn: nqn.2026-01.test:disk
    serial: "0123"
    model: A model
    allow: [nqn.2026-01.test:host]
targets:
  - iqn: iqn.2026-01.test:disk
    allow: [iqn.2026-01.test:host]
volumes:
  - name: one
    source: café one.img
    size: 2M
    subsystem: nqn.2026-01.test:disk
    nsid: 7
    target: iqn.2026-01.test:disk
    lun: 0
    uuid: 0e1c6e0a-52d5-4f0c-9a0b-1c1f0f6d2a11
    nguid: none
    eui64: 0011223344556677
    naa: 6001405aaaaaaaaaaaaaaaaaaaaaaaaa
    serial: 5f6d2a11-0e1c-6e0a-52d5-4f0c9a0b1c1f
    vendor: LIO-ORG
    product: one
  - source: mem:1M
    block-size: 4096
    read-only: yes
    iops-limit: 1000
    bandwidth-limit: 10M
