#include "iscsi/wire.h"

#include <ctype.h>

#include "base/text.h"

const char *iscsi_login_status_text(unsigned status)
{
	static const struct {
		enum iscsi_login_status status;
		const char *text;
	} texts[] = {
		{ ISCSI_LOGIN_NOT_AUTHENTICATED, "authentication failed" },
		{ ISCSI_LOGIN_FORBIDDEN, "this initiator is not allowed" },
		{ ISCSI_LOGIN_NOT_FOUND, "there is no such target" },
		{ ISCSI_LOGIN_REMOVED, "the target has been removed" },
		{ ISCSI_LOGIN_BAD_VERSION, "the version of iSCSI is not supported" },
		{ ISCSI_LOGIN_TOO_MANY_CONNECTIONS, "there are too many connections" },
		{ ISCSI_LOGIN_MISSING_PARAMETER, "a name is missing" },
		{ ISCSI_LOGIN_BAD_SESSION_TYPE, "that type of session is not supported" },
		{ ISCSI_LOGIN_NO_SUCH_SESSION, "there is no session to add this connection to" },
		{ ISCSI_LOGIN_INVALID_REQUEST, "another request came during the login" },
		{ ISCSI_LOGIN_UNAVAILABLE, "the target is not available now" },
		{ ISCSI_LOGIN_NO_RESOURCES, "the target has no resources for it" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(texts); i++)
		if (texts[i].status == status)
			return texts[i].text;
	return status < ISCSI_LOGIN_TARGET_ERROR ? "the request was wrong"
						 : "the target has failed";
}

bool iscsi_take_name(char out[ISCSI_NAME_MAX + 1], const char *text)
{
	if (!text_trim(out, ISCSI_NAME_MAX + 1, text))
		return false;
	for (char *at = out; *at; at++)
		*at = (char)(isascii(*at) ? tolower(*at) : *at);
	return *out && text_is_clean(out);
}

int iscsi_parse_name(char out[ISCSI_NAME_MAX + 1], const char *text, struct error *err)
{
	bool valid = iscsi_take_name(out, text) && strlen(out) > 4 && !strpbrk(out, " ,=/") &&
		     (strncmp(out, "iqn.", 4) == 0 || strncmp(out, "eui.", 4) == 0 ||
		      strncmp(out, "naa.", 4) == 0);

	if (valid)
		return 0;
	return error_set(err, -EINVAL,
			 "'%s' is not an IQN; write one like iqn.2026-01.com.example:disk, of up "
			 "to %d bytes",
			 text, ISCSI_NAME_MAX);
}
