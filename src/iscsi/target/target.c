/* iSCSI's entry in the table of protocols. */
#include <stdio.h>

#include "iscsi/target/handover.h"
#include "target/shell_word.h"

static bool authenticates(const struct credentials *credentials)
{
	return *credentials->chap.initiator.user;
}

static json_t *connect_command(const struct target_endpoint *endpoint)
{
	const struct chap_config *chap = &endpoint->credentials->chap;
	char node[2 * sizeof(struct shell_word) + 64];
	char one_way[sizeof(node) + 2 * sizeof(struct shell_word)] = "";
	char mutual[2 * sizeof(struct shell_word)] = "";

	snprintf(node, sizeof(node), "iscsiadm -m node -T %s -p %s -I %s",
		 shell_word(endpoint->export_name).text,
		 shell_word(address_text(endpoint->address).text).text,
		 endpoint->carrier == OVER_RDMA ? "iser" : "default");
	if (*chap->initiator.user)
		snprintf(one_way, sizeof(one_way),
			 " && %s -o update -n node.session.auth.authmethod -v CHAP -n "
			 "node.session.auth.username -v %s -n node.session.auth.password -v "
			 "\"$FERRY_CHAP_SECRET\"",
			 node, shell_word(chap->initiator.user).text);
	if (*chap->target.user)
		snprintf(mutual, sizeof(mutual),
			 " -n node.session.auth.username_in -v %s -n node.session.auth.password_in "
			 "-v \"$FERRY_MUTUAL_CHAP_SECRET\"",
			 shell_word(chap->target.user).text);
	return json_sprintf("%s -o new%s%s && %s --login", node, one_way, mutual, node);
}

const struct target_ops iscsi_target_ops = {
	.protocols = { [OVER_TCP] = PROTOCOL_ISCSI_TCP, [OVER_RDMA] = PROTOCOL_ISER },
	.host_names = ACCESS_IQN,
	.target_bytes = sizeof(struct iscsi_target),
	.tcp = &iscsi_tcp_target_ops,
	.rdma_requested = iscsi_iser_requested,
	.conn = &iscsi_conn_ops,
	.handover = &iscsi_handover_ops,
	.authenticates = authenticates,
	.connect_command = connect_command,
};
