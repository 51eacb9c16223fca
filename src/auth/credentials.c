#include "auth/credentials.h"

#include <limits.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "base/rights.h"
#include "base/text.h"

static int read_secret(char secret[CHAP_TEXT_BYTES], const char *path, struct error *err)
{
	char clean[PATH_MAX];
	int code = !file_clean_path(clean, sizeof(clean), path) ? -ENOENT
		   : access(clean, R_OK)			? -errno
								: 0;

	/* The path is not shown unless it exists, in case the secret itself was given. */
	if (rights_explain(err, code, clean, RIGHT_READ))
		return err->code = -EINVAL;
	if (code)
		return error_set(err, -EINVAL,
				 "cannot read that file: %s; name a file that holds the secret",
				 strerror(-code));
	if (!file_read_line(clean, secret, CHAP_TEXT_BYTES))
		return error_set(err, -EINVAL,
				 "the first line of %s has to be a secret of 1 to %d bytes, in "
				 "ASCII or UTF-8",
				 clean, CHAP_TEXT_BYTES - 1);
	return 0;
}

static bool is_user(enum credential which)
{
	return which == CREDENTIAL_CHAP_USER || which == CREDENTIAL_MUTUAL_CHAP_USER;
}

int credentials_set_text(struct credentials *credentials, enum credential which, const char *text,
			 struct error *err)
{
	struct chap_account *account = which <= CREDENTIAL_CHAP_SECRET
					       ? &credentials->chap.initiator
					       : &credentials->chap.target;

	if (is_user(which))
		return chap_set_user(account, text, err);
	if (which < CREDENTIAL_DHCHAP_KEY) {
		memset(account->secret, 0, sizeof(account->secret));
		text_copy(account->secret, sizeof(account->secret), text);
		return 0;
	}
	if (which == CREDENTIAL_TLS_KEY)
		return key_parse(&credentials->tls, KEY_TLS, text, err);
	return key_parse(which == CREDENTIAL_DHCHAP_KEY ? &credentials->dhchap.host
							: &credentials->dhchap.target,
			 KEY_DHCHAP, text, err);
}

int credentials_set(struct credentials *credentials, enum credential which, const char *value,
		    struct error *err)
{
	char secret[CHAP_TEXT_BYTES];

	if (!is_user(which) && read_secret(secret, value, err))
		return err->code;
	return credentials_set_text(credentials, which, is_user(which) ? value : secret, err);
}

int credentials_check_keys(const struct credentials *credentials, struct error *err)
{
	if (credentials->dhchap.target.length && !credentials->dhchap.host.length)
		return error_set(
			err, -EINVAL,
			"mutual DH-HMAC-CHAP needs the host's key too; give --dhchap-key-file");
	return 0;
}

void credentials_override(struct credentials *credentials, const struct credentials *own)
{
	if (own && *own->chap.initiator.user)
		credentials->chap = own->chap;
	if (own && own->dhchap.host.length)
		credentials->dhchap = own->dhchap;
	if (own && own->tls.length)
		credentials->tls = own->tls;
}
