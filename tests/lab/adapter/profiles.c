/*
 * The adapters. "providers/" is rdma-core 64.0 unless a comment says 44.0, and "hw/", "sw/" and
 * "core/" are under drivers/infiniband of Linux 6.12. "Firmware" marks a limit that the driver only
 * passes on; the value here is then a cautious guess. The flags are those that bear on storage.
 */
#include <sys/param.h>

#include "profile.h"

#define BASIC (OPCODE(SEND) | OPCODE(RDMA_WRITE) | OPCODE(RDMA_WRITE_WITH_IMM) | OPCODE(RDMA_READ))
#define WINDOW_OPCODES (OPCODE(BIND_MW) | OPCODE(LOCAL_INV))
#define TYPE_1 (1U << IBV_MW_TYPE_1)
#define TYPE_2 (1U << IBV_MW_TYPE_2)
#define WINDOW_FLAGS (IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B)

/* include/rdma/ib_cm.h: 92, 196 and 148 bytes. The RDMA CM's header takes 36 of the first. */
#define IB_PRIVATE_BYTES .private_bytes = { 56, 196, 148 }

static size_t power_of_two(size_t least)
{
	size_t power = 1;

	while (power < least)
		power *= 2;
	return power;
}

static size_t pages(size_t bytes)
{
	return roundup(bytes, PAGE_BYTES);
}

/* providers/mlx5/verbs.c create_cq(), and providers/bnxt_re/verbs.c (44.0) bnxt_re_create_cq(). */
static size_t ring_entries(size_t asked)
{
	return power_of_two(asked + 1) - 1;
}

/*
 * providers/mlx5/verbs.c mlx5_calc_send_wqe(), mlx5_calc_sq_size() and mlx5_calc_rq_size(). Each
 * send entry has 192 bytes of room for binding a window (_sq_overhead()).
 */
static size_t mlx5_qp(const struct ibv_qp_cap *cap)
{
	size_t inlined = cap->max_inline_data ? cap->max_inline_data + 4 : 0;
	size_t send = roundup(192 + MAX(inlined, (size_t)cap->max_send_sge * 16), 64);
	size_t receive = power_of_two((size_t)cap->max_recv_sge * 16);

	return pages(power_of_two(cap->max_send_wr * send) +
		     (cap->max_recv_wr ? power_of_two(cap->max_recv_wr) * receive : 0));
}

/* providers/mlx5/verbs.c create_cq() and get_cqe_size(). */
static size_t mlx5_cq(size_t entries)
{
	return pages(power_of_two(entries + 1) * 64);
}

/* providers/mlx5/srq.c mlx5_alloc_srq_buf(), for one SGE. Half of it is a wait queue. */
static size_t mlx5_srq(size_t entries)
{
	return pages(power_of_two(2 * entries + 1) * 32);
}

/*
 * providers/bnxt_re/verbs.c bnxt_re_get_sqmem_size() and bnxt_re_get_rqmem_size(), with entries of
 * the static size. A send has a record of 16 bytes beside it, and 128 entries are kept back.
 */
static size_t bnxt_qp(const struct ibv_qp_cap *cap)
{
	return pages(power_of_two(cap->max_send_wr + 129) * (128 + 16)) +
	       (cap->max_recv_wr ? pages(power_of_two(cap->max_recv_wr + 1) * 128) : 0);
}

/* providers/bnxt_re/verbs.c bnxt_re_create_cq() doubles the ring, to ring its doorbell later. */
static size_t bnxt_cq(size_t entries)
{
	return pages(power_of_two(2 * entries + 1) * 32);
}

/* providers/bnxt_re/verbs.c (44.0) bnxt_re_create_cq(). */
static size_t bnxt_44_cq(size_t entries)
{
	return pages(power_of_two(entries + 1) * 32);
}

/* providers/bnxt_re/verbs.c bnxt_re_get_srqmem_size(). */
static size_t bnxt_srq(size_t entries)
{
	return pages(power_of_two(entries + 1) * 128);
}

/* providers/irdma/uk.c irdma_get_wqe_shift(): the units of 32 bytes in an entry. */
static size_t irdma_quanta(unsigned sges, unsigned inlined)
{
	if (sges <= 1 && inlined <= 8)
		return 1;
	if (sges < 4 && inlined <= 39)
		return 2;
	return sges < 8 ? 4 : 8;
}

/*
 * providers/irdma/uk.c irdma_get_sqdepth() and irdma_get_rqdepth(), and uverbs.c
 * irdma_vmapped_qp(), whose shadow area begins another page.
 */
static size_t irdma_qp(const struct ibv_qp_cap *cap)
{
	size_t send = cap->max_send_wr * irdma_quanta(cap->max_send_sge, cap->max_inline_data);
	size_t receive = cap->max_recv_wr * irdma_quanta(cap->max_recv_sge, 0);

	return pages(power_of_two(send + 258) * 32) + pages(power_of_two(receive + 1) * 32) +
	       PAGE_BYTES;
}

/* providers/irdma/uverbs.c get_cq_size() and ucreate_cq(), with a page for the shadow area. */
static size_t irdma_cq(size_t entries)
{
	return pages((entries + 1) * 2 * 32) + PAGE_BYTES;
}

/* hw/cxgb4/cq.c c4iw_create_cq(). */
static size_t cxgb4_entries(size_t asked)
{
	return roundup(asked + 2, 16) - 2;
}

/* providers/qedr/qelr_verbs.c qelr_create_qp_buffers_sq() and _rq(): four SGEs an entry. */
static size_t qedr_qp(const struct ibv_qp_cap *cap)
{
	return pages((size_t)cap->max_send_wr * 64) + pages((size_t)cap->max_recv_wr * 64);
}

/* providers/qedr/qelr_verbs.c qelr_create_cq(). */
static size_t qedr_cq(size_t entries)
{
	return pages((entries + 1) * 32);
}

/* providers/qedr/qelr_verbs.c qelr_create_srq_buffers(): four SGEs and a header. */
static size_t qedr_srq(size_t entries)
{
	return pages(entries * 80);
}

static const struct queue_bytes mlx5_bytes = { mlx5_qp, mlx5_cq, mlx5_srq };
static const struct queue_bytes bnxt_bytes = { bnxt_qp, bnxt_cq, bnxt_srq };
static const struct queue_bytes bnxt_44_bytes = { bnxt_qp, bnxt_44_cq, bnxt_srq };
static const struct queue_bytes irdma_bytes = { irdma_qp, irdma_cq, NULL };
static const struct queue_bytes qedr_bytes = { qedr_qp, qedr_cq, qedr_srq };

/*
 * Flags: hw/bnxt_re/ib_verbs.c bnxt_re_query_device(). Read depths: qplib_sp.c
 * bnxt_qplib_get_dev_attr() caps them at 126. Queue sizes: firmware; the same function gives 4351
 * for the newest chips. SGEs and inline data: providers/bnxt_re/verbs.c bnxt_re_get_sq_slots().
 * Opcodes: main.h bnxt_re_ibv_to_bnxt_wr_opcd(). main.c has no alloc_mw. Purging:
 * bnxt_re_destroy_qp().
 */
#define BNXT_RE                                                                                 \
	.vendor_id = 0x14e4,                                                                    \
	.flags = IBV_DEVICE_MEM_MGT_EXTENSIONS | IBV_DEVICE_RC_RNR_NAK_GEN | WINDOW_FLAGS,      \
	.max_qp_wr = 4351, .max_cqe = 65535, .max_srq_wr = 4095, .max_sge = 6, .max_sge_rd = 6, \
	.reads_in = 126, .reads_out = 126, .max_inline = 96, IB_PRIVATE_BYTES,                  \
	.opcodes = BASIC | OPCODE(SEND_WITH_IMM), .purges_cq = true

/*
 * The E810. Flags: hw/irdma/verbs.c irdma_query_device(), which names no type 2 window. Limits:
 * ctrl.c irdma_sc_dev_init(), user.h and icrdma_hw.h. Linux 6.12 gives it no shared queues.
 * Opcodes: providers/irdma/uverbs.c irdma_upost_send(), with the qp_caps of hw/irdma/verbs.c
 * irdma_create_qp(). Purging: irdma_udestroy_qp().
 */
#define IRDMA                                                                                      \
	.vendor_id = 0x8086, .max_qp_wr = 4063, .max_cqe = 1048574, .max_sge = 13,                 \
	.max_sge_rd = 13, .reads_in = 127, .reads_out = 255, .max_inline = 101, .purges_cq = true, \
	.pinned = &irdma_bytes
#define IRDMA_FLAGS (IBV_DEVICE_MEM_MGT_EXTENSIONS | IBV_DEVICE_MEM_WINDOW)
#define IRDMA_OPCODES (BASIC | OPCODE(SEND_WITH_INV) | WINDOW_OPCODES)
#define IRDMA_ROCE                                               \
	IRDMA, .flags = IRDMA_FLAGS | IBV_DEVICE_RC_RNR_NAK_GEN, \
	       .opcodes = IRDMA_OPCODES | OPCODE(SEND_WITH_IMM), IB_PRIVATE_BYTES

const struct profile profiles[] = {
	/*
	 * Flags: hw/mlx5/main.c mlx5_ib_query_device(). Limits: firmware, taking send entries of at
	 * most 512 bytes, as MLX5_MAX_SGE_RD does. Opcodes: providers/mlx5/qp.c mlx5_ib_opcode[].
	 * Purging: verbs.c mlx5_destroy_qp().
	 */
	{
		.name = "mlx5",
		.vendor_id = 0x02c9,
		.flags = IBV_DEVICE_MEM_MGT_EXTENSIONS | IBV_DEVICE_RC_RNR_NAK_GEN | WINDOW_FLAGS,
		.max_qp_wr = 8192,
		.max_cqe = 4194303,
		.max_srq_wr = 32767,
		.max_sge = 20,
		.max_sge_rd = 20,
		.reads_in = 16,
		.reads_out = 16,
		.max_inline = 316,
		IB_PRIVATE_BYTES,
		.window_types = TYPE_1 | TYPE_2,
		.opcodes = BASIC | OPCODE(SEND_WITH_IMM) | OPCODE(SEND_WITH_INV) | WINDOW_OPCODES,
		.cq_entries = ring_entries,
		.purges_cq = true,
		.pinned = &mlx5_bytes,
	},
	/*
	 * Since 47.0, bnxt_re_post_send() accepts a Send with Invalidate, but still gives it the
	 * opcode 0xff. The device's answer is in spdk/spdk#3926.
	 */
	{
		.name = "bnxt_re",
		BNXT_RE,
		.failing_opcodes = OPCODE(SEND_WITH_INV),
		.pinned = &bnxt_bytes,
	},
	/* In 44.0, bnxt_re_post_send() refuses it. */
	{ .name = "bnxt_re-44", BNXT_RE, .cq_entries = ring_entries, .pinned = &bnxt_44_bytes },
	/* providers/irdma/uverbs.c irdma_ualloc_mw() takes either type. */
	{ .name = "irdma-roce", IRDMA_ROCE, .window_types = TYPE_1 | TYPE_2 },
	/* In 44.0, and up to 60.0, it refuses type 2. */
	{ .name = "irdma-roce-44", IRDMA_ROCE, .window_types = TYPE_1 },
	/*
	 * Private data: hw/irdma/cm.h allows 512 bytes, which is more than librdmacm can pass. The
	 * adapter has windows in this mode too, but siw has none to lend.
	 */
	{
		.name = "irdma-iwarp",
		.iwarp = true,
		IRDMA,
		.flags = IRDMA_FLAGS,
		.opcodes = IRDMA_OPCODES & ~WINDOW_OPCODES,
		.private_bytes = { 255, 255, 255 },
	},
	/*
	 * Flags and SGEs: hw/cxgb4/provider.c c4iw_query_device() and t4.h. Queue sizes: device.c
	 * c4iw_alloc(). Read depths: cm.c c4iw_max_read_depth. Private data: iw_cxgb4.h allows 256
	 * bytes, of which MPA revision 2 takes 4. Shared queues and Write with immediate data
	 * depend on the firmware, and are left out. providers/cxgb4/dev.c has no alloc_mw. Opcodes
	 * and the look at the first SGE: qp.c c4iw_post_send(). Purging: cq.c c4iw_poll_cq_one().
	 */
	{
		.name = "cxgb4",
		.iwarp = true,
		.vendor_id = 0x1425,
		.flags = IBV_DEVICE_MEM_MGT_EXTENSIONS | IBV_DEVICE_MEM_WINDOW,
		.max_qp_wr = 8189,
		.max_cqe = 65518,
		.max_sge = 4,
		.max_sge_rd = 1,
		.reads_in = 32,
		.reads_out = 32,
		.max_inline = 280,
		.private_bytes = { 252, 252, 252 },
		.opcodes = (BASIC & ~OPCODE(RDMA_WRITE_WITH_IMM)) | OPCODE(SEND_WITH_INV),
		.reads_first_sge = true,
		.cq_entries = cxgb4_entries,
		.purges_cq = true,
	},
	/*
	 * In RoCE mode. Flags and the rounding of read depths: hw/qedr/verbs.c qedr_query_device().
	 * Limits: drivers/net/ethernet/qlogic/qed/qed_rdma.c qed_rdma_init_devinfo(). Opcodes:
	 * providers/qedr/qelr_verbs.c __qelr_post_send(). qelr_main.c has no alloc_mw.
	 */
	{
		.name = "qedr",
		.vendor_id = 0x1077,
		.flags = IBV_DEVICE_MEM_MGT_EXTENSIONS | IBV_DEVICE_RC_RNR_NAK_GEN,
		.max_qp_wr = 32767,
		.max_cqe = 8388480,
		.max_srq_wr = 32767,
		.max_sge = 4,
		.max_sge_rd = 4,
		.reads_in = 32,
		.reads_out = 32,
		.max_inline = 256,
		IB_PRIVATE_BYTES,
		.opcodes = BASIC | OPCODE(SEND_WITH_IMM) | OPCODE(SEND_WITH_INV),
		.pinned = &qedr_bytes,
	},
	/*
	 * Flags and limits: hw/hfi1/verbs.c hfi1_fill_device_attr(), with the module's defaults.
	 * Inline data: sw/rdmavt/qp.c rvt_create_qp() and rvt_post_one_wr(). Every post is a system
	 * call, so the opcodes are those of core/uverbs_cmd.c ib_uverbs_post_send().
	 * providers/hfi1verbs/hfiverbs.c has no alloc_mw.
	 */
	{
		.name = "hfi1",
		.vendor_id = 0x1175,
		.flags = IBV_DEVICE_MEM_MGT_EXTENSIONS | IBV_DEVICE_RC_RNR_NAK_GEN,
		.max_qp_wr = 16383,
		.max_cqe = 3145727,
		.max_srq_wr = 131071,
		.max_sge = 96,
		.max_sge_rd = 96,
		.reads_in = 16,
		.reads_out = 255,
		.ignores_inline = true,
		IB_PRIVATE_BYTES,
		.opcodes = BASIC | OPCODE(SEND_WITH_IMM) | OPCODE(SEND_WITH_INV),
	},
	{ 0 },
};
