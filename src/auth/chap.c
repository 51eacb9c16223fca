#include "auth/chap.h"

#include <limits.h>
#include <openssl/evp.h>
#include <unistd.h>

#include "base/text.h"

int chap_set_user(struct chap_account *account, const char *text, struct error *err)
{
	if (text_trim(account->user, sizeof(account->user), text) && *account->user &&
	    text_is_clean(account->user))
		return 0;
	return error_set(err, -EINVAL, "a CHAP user's name is text of 1 to %d bytes",
			 CHAP_TEXT_BYTES - 1);
}

static int finish_account(struct chap_account *account, const char *option, const char *variable,
			  struct error *err)
{
	const char *secret = getenv(variable);

	if (!*account->user)
		return *account->secret
			       ? error_set(err, -EINVAL,
					   "a CHAP secret needs a user; give --%s-user", option)
			       : 0;
	if (!*account->secret && secret &&
	    !text_trim(account->secret, sizeof(account->secret), secret))
		return error_set(err, -EINVAL, "%s has more than %d bytes", variable,
				 CHAP_TEXT_BYTES - 1);
	if (!*account->secret)
		return error_set(err, -EINVAL,
				 "a CHAP user needs a secret; give --%s-secret-file, or set %s",
				 option, variable);
	return 0;
}

int chap_config_finish(struct chap_config *config, struct error *err)
{
	if (finish_account(&config->initiator, "chap", "FERRY_CHAP_SECRET", err) ||
	    finish_account(&config->target, "mutual-chap", "FERRY_MUTUAL_CHAP_SECRET", err))
		return err->code;
	if (*config->target.user && !*config->initiator.user)
		return error_set(err, -EINVAL,
				 "mutual CHAP needs one-way CHAP too; give --chap-user");
	/* RFC 7143 section 9.2.1: with one secret, an end's response can be reflected to it. */
	if (*config->target.user && strcmp(config->initiator.secret, config->target.secret) == 0)
		return error_set(err, -EINVAL,
				 "the two directions of mutual CHAP need different secrets");
	return 0;
}

static const EVP_MD *digest_of(uint64_t algorithm)
{
	return algorithm == CHAP_MD5	  ? EVP_md5()
	       : algorithm == CHAP_SHA1	  ? EVP_sha1()
	       : algorithm == CHAP_SHA256 ? EVP_sha256()
					  : NULL;
}

size_t chap_response_bytes(uint64_t algorithm)
{
	return digest_of(algorithm) ? (size_t)EVP_MD_get_size(digest_of(algorithm)) : 0;
}

bool chap_respond(uint8_t response[CHAP_RESPONSE_MAX], enum chap_algorithm algorithm, uint8_t id,
		  const struct chap_account *account, const uint8_t *challenge, size_t length)
{
	EVP_MD_CTX *context = must(EVP_MD_CTX_new());
	bool done = EVP_DigestInit(context, digest_of(algorithm)) &&
		    EVP_DigestUpdate(context, &id, 1) &&
		    EVP_DigestUpdate(context, account->secret, strlen(account->secret)) &&
		    EVP_DigestUpdate(context, challenge, length) &&
		    EVP_DigestFinal(context, response, NULL);

	EVP_MD_CTX_free(context);
	return done;
}
