#include "nvme/wire.h"

#include <strings.h>

#include "base/text.h"
#include "volume/pi.h"

static const struct {
	int code;
	uint16_t status;
} outcomes[] = {
	{ 0, NVME_SUCCESS },
	{ -EROFS, NVME_WRITE_PROTECTED },
	{ -ERANGE, NVME_LBA_OUT_OF_RANGE },
	{ -ENOSPC, NVME_CAPACITY_EXCEEDED },
	{ -EINVAL, NVME_INVALID_FIELD },
	{ -ENXIO, NVME_INVALID_NAMESPACE },
	{ -EOPNOTSUPP, NVME_INVALID_OPCODE },
	{ -EBUSY, NVME_RESERVATION_CONFLICT },
	{ -EILSEQ, NVME_COMPARE_FAILURE },
	{ -PI_GUARD_ERROR, NVME_GUARD_ERROR },
	{ -PI_APPLICATION_ERROR, NVME_APPLICATION_TAG_ERROR },
	{ -PI_REFERENCE_ERROR, NVME_REFERENCE_TAG_ERROR },
	{ -ECANCELED, NVME_PREEMPTED },
	{ -ENOLINK, NVME_ANA_INACCESSIBLE },
	{ -EAGAIN, NVME_NOT_READY },
};

uint16_t nvme_status_from_errno(int code, bool reading)
{
	for (size_t i = 0; i < ARRAY_SIZE(outcomes); i++)
		if (outcomes[i].code == code)
			return outcomes[i].status |
			       (code && code != -ECANCELED && code != -ENOLINK && code != -EAGAIN
					? NVME_DO_NOT_RETRY
					: 0);
	return reading ? NVME_READ_ERROR : NVME_WRITE_FAULT;
}

int nvme_status_to_errno(uint16_t status)
{
	for (size_t i = 0; i < ARRAY_SIZE(outcomes); i++)
		if (outcomes[i].status == (status & NVME_STATUS_MASK) &&
		    outcomes[i].code != -ECANCELED)
			return outcomes[i].code;
	return -EIO;
}

const char *nvme_rdma_status_text(unsigned status)
{
	static const char *const texts[] = {
		[NVME_RDMA_BAD_LENGTH] = "the request is too short",
		[NVME_RDMA_BAD_FORMAT] = "the request has an unknown format",
		[NVME_RDMA_BAD_QUEUE_ID] = "the queue's number is not allowed",
		[NVME_RDMA_BAD_HSQSIZE] = "the send queue's size is not allowed",
		[NVME_RDMA_BAD_HRQSIZE] = "the receive queue's size is not allowed",
		[NVME_RDMA_NO_RESOURCES] = "the target has no resources for it",
		[NVME_RDMA_BAD_IRD] = "the host allows too few RDMA Reads",
		[NVME_RDMA_BAD_ORD] = "the host wants too many RDMA Reads",
		[NVME_RDMA_BAD_CONTROLLER_ID] = "the controller is unknown",
	};

	return status && status < ARRAY_SIZE(texts) ? texts[status] : "it gave no reason";
}

const char *nvme_transport_scheme(unsigned trtype)
{
	if (trtype == NVME_TRANSPORT_RDMA)
		return "nvme+rdma";
	return trtype == NVME_TRANSPORT_TCP ? "nvme+tcp" : NULL;
}

bool nvme_is_plain_name(const char *text)
{
	return *text && strncasecmp(text, "nqn.", 4) != 0 && strlen(text) <= NVME_NQN_MAX &&
	       text_is_clean(text) && *text != ' ' && text[strlen(text) - 1] != ' ';
}

int nvme_parse_nqn(char out[NVME_NQN_MAX + 1], const char *text, struct error *err)
{
	if (!text_trim(out, NVME_NQN_MAX + 1, text))
		return error_set(err, -EINVAL, "an NQN has at most %d bytes", NVME_NQN_MAX);
	if (strncasecmp(out, "nqn.", 4) != 0 || !out[4] || !text_is_clean(out))
		return error_set(err, -EINVAL,
				 "'%s' is not an NQN; write one like nqn.2026-01.com.example:disk",
				 text);
	if (strncmp(out, "nqn.", 4) != 0)
		return error_set(
			err, -EINVAL,
			"hosts compare NQNs exactly, and want 'nqn.' in lower case, not '%s'", out);
	return 0;
}
