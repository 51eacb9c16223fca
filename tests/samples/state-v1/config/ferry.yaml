listen: [127.0.0.2, 127.0.0.1]
allow: 127.0.0.0/8
volumes:
# {source: gone.img, subsystem: "nqn.2026-01.test:disk", target: "iqn.2026-01.test:disk"}
  - {source: first.img, subsystem: "nqn.2026-01.test:disk", target: "iqn.2026-01.test:disk"}
  - {source: Café.img, subsystem: "nqn.2026-01.test:disk", target: "iqn.2026-01.test:disk"}
  - {source: "mem:64K", name: Mémoire, subsystem: "nqn.2026-01.test:disk", target: "iqn.2026-01.test:disk"}
  - {source: My_Disk.img, subsystem: "nqn.2026-01.test:disk", nsid: 9, target: "iqn.2026-01.test:disk", lun: 7}
  - {source: Résumé.img}
  - {source: nnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnn.img, name: nnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnnn}
  - {source: scsi.img}
  - {source: nvme.img}
  - {source: tagged.img, protection: 1}
  - {source: private.img, allow: ["iqn.2026-01.test:host1", "nqn.2026-01.test:host1"]}
