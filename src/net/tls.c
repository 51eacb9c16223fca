#include "net/tls.h"

#include <openssl/err.h>
#include <openssl/hmac.h>
#include <openssl/ssl.h>

#include "base/bytes.h"
#include "base/sys.h"

#define RECORD_BYTES (16 * KIB)
#define IDENTITIES_MAX 8

/* A stream's TLS state. stream_close() frees it. */
struct tls {
	struct stream *stream;
	SSL *ssl;
	struct tls_psk psk;
	unsigned key_index; /* Which of the keys is in use. */
	/* The latest handshake message, in OpenSSL's buffer. Valid while OpenSSL processes it. */
	const uint8_t *message;
	size_t message_length;
	bool key_chosen;
	bool (*find)(struct stream *stream, const char *identity, struct tls_psk *psk);
	void (*secured)(struct stream *stream);
	/* Reads input that OpenSSL still holds, for which the socket does not signal. */
	struct timer leftover;
	int socket_code;
};

static SSL_CTX *context;
static BIO_METHOD *through_seam;

static int socket_outcome(BIO *bio, ssize_t count, int direction)
{
	BIO_clear_retry_flags(bio);
	if (count == -EAGAIN)
		BIO_set_flags(bio, direction | BIO_FLAGS_SHOULD_RETRY);
	else if (count <= 0)
		((struct tls *)BIO_get_data(bio))->socket_code = count ? (int)count : -EPIPE;
	return count > 0 ? (int)count : -1;
}

static int socket_of(BIO *bio)
{
	return ((struct tls *)BIO_get_data(bio))->stream->watch.fd;
}

static int socket_read(BIO *bio, char *data, int length)
{
	return socket_outcome(
		bio, sys->receive(socket_of(bio), &(struct iovec){ data, (size_t)length }, 1, 0),
		BIO_FLAGS_READ);
}

static int socket_write(BIO *bio, const char *data, int length)
{
	return socket_outcome(
		bio,
		sys->send(socket_of(bio), &(struct iovec){ (char *)data, (size_t)length }, 1, 0),
		BIO_FLAGS_WRITE);
}

static long socket_control(BIO *bio, int command, long number, void *pointer)
{
	return command == BIO_CTRL_FLUSH;
}

static const char *suite_of(const struct tls_psk *psk)
{
	return psk->length == 32 ? "TLS_AES_128_GCM_SHA256" : "TLS_AES_256_GCM_SHA384";
}

static SSL_SESSION *session_of(const struct tls *tls)
{
	const uint8_t suite[] = { 0x13, tls->psk.length == 32 ? 0x01 : 0x02 };
	SSL_SESSION *session = must(SSL_SESSION_new());

	SSL_SESSION_set1_master_key(session, tls->psk.keys[tls->key_index], tls->psk.length);
	SSL_SESSION_set_cipher(session, SSL_CIPHER_find(tls->ssl, suite));
	SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION);
	return session;
}

static void message_passed(int outgoing, int version, int type, const void *data, size_t length,
			   SSL *ssl, void *unused)
{
	struct tls *tls = SSL_get_app_data(ssl);

	if (!outgoing && type == SSL3_RT_HANDSHAKE) {
		tls->message = data;
		tls->message_length = length;
	}
}

/* HKDF-Expand-Label (RFC 8446 section 7.1) for one block, in place. */
static void expand_label(const EVP_MD *digest, uint8_t *secret, const char *label,
			 const uint8_t *hash, size_t hash_length)
{
	int length = EVP_MD_get_size(digest);
	uint8_t info[32 + EVP_MAX_MD_SIZE] = { 0, (uint8_t)length, (uint8_t)strlen(label) };
	uint8_t *end = mempcpy(info + 3, label, info[2]);

	*end++ = (uint8_t)hash_length;
	end = mempcpy(end, hash, hash_length);
	*end++ = 1;
	must(HMAC(digest, secret, length, info, (size_t)(end - info), secret, NULL));
}

/*
 * Picks the key that made the first ClientHello's binder (RFC 8446 section 4.2.11.2), which covers
 * the hello's first `signed_bytes`. This only chooses: OpenSSL checks the binder afterwards.
 */
static void choose_key(struct tls *tls, size_t signed_bytes, const uint8_t *binder)
{
	const EVP_MD *digest = tls->psk.length == 32 ? EVP_sha256() : EVP_sha384();
	uint8_t of_nothing[EVP_MAX_MD_SIZE], of_hello[EVP_MAX_MD_SIZE], secret[EVP_MAX_MD_SIZE];
	size_t length = tls->psk.length;

	EVP_Digest("", 0, of_nothing, NULL, digest, NULL);
	EVP_Digest(tls->message, signed_bytes, of_hello, NULL, digest, NULL);
	for (unsigned i = 0; i < tls->psk.key_count; i++) {
		must(HMAC(digest, "", 0, tls->psk.keys[i], length, secret, NULL));
		expand_label(digest, secret, "tls13 ext binder", of_nothing, length);
		expand_label(digest, secret, "tls13 finished", of_nothing, 0);
		must(HMAC(digest, secret, (int)length, of_hello, length, secret, NULL));
		if (CRYPTO_memcmp(secret, binder, length) == 0)
			tls->key_index = i;
	}
	OPENSSL_cleanse(secret, sizeof(secret));
}

/* `binders` is the list that ends the ClientHello, and `index` counts the offered identities. */
static void find_binder(struct tls *tls, const uint8_t *binders, size_t length, int index)
{
	size_t at = 2;

	/* The hello that follows a HelloRetryRequest keeps the first one's key. */
	if (tls->key_chosen) {
		tls->key_index = MIN(tls->key_index, tls->psk.key_count - 1);
		return;
	}
	tls->key_chosen = true;
	for (; index && at < length; index--)
		at += 1 + (size_t)binders[at];
	if (range_within(at + 1, tls->psk.length, length) && length <= tls->message_length)
		choose_key(tls, tls->message_length - length, binders + at + 1);
}

/*
 * Finds the key in the ClientHello's pre_shared_key extension (RFC 8446 section 4.2.11). It has to
 * happen this early, because OpenSSL picks a cipher suite before it looks at the identities.
 */
static int hello_arrived(SSL *ssl, int *alert, void *unused)
{
	struct tls *tls = SSL_get_app_data(ssl);
	const uint8_t *offers;
	size_t whole = 0, at = 2;

	SSL_client_hello_get0_ext(ssl, TLSEXT_TYPE_psk, &offers, &whole);

	size_t length = whole < at ? 0 : MIN(whole, at + be_load(offers, 2));

	for (int i = 0; i < IDENTITIES_MAX && at + 2 <= length; i++) {
		size_t size = be_load(offers + at, 2);
		char identity[TLS_IDENTITY_BYTES] = "";

		if (size < sizeof(identity) && range_within(at + 2, size, length))
			memcpy(identity, offers + at + 2, size);
		memcpy(tls->psk.identity, identity, sizeof(identity));
		if (tls->find(tls->stream, identity, &tls->psk)) {
			find_binder(tls, offers + length, whole - length, i);
			return SSL_set_ciphersuites(ssl, suite_of(&tls->psk));
		}
		at += 2 + size + 4;
	}
	*alert = SSL_AD_UNKNOWN_PSK_IDENTITY;
	return SSL_CLIENT_HELLO_ERROR;
}

static int find_session(SSL *ssl, const unsigned char *identity, size_t length,
			SSL_SESSION **session)
{
	const struct tls *tls = SSL_get_app_data(ssl);

	*session = length == strlen(tls->psk.identity) &&
				   memcmp(identity, tls->psk.identity, length) == 0
			   ? session_of(tls)
			   : NULL;
	return 1;
}

static int use_session(SSL *ssl, const EVP_MD *digest, const unsigned char **identity,
		       size_t *length, SSL_SESSION **session)
{
	const struct tls *tls = SSL_get_app_data(ssl);

	*identity = (const uint8_t *)tls->psk.identity;
	*length = strlen(tls->psk.identity);
	*session = session_of(tls);
	return 1;
}

static void make_context(void)
{
	context = must(SSL_CTX_new(TLS_method()));
	SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
	SSL_CTX_set_num_tickets(context, 0);
	SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
	SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE |
					  SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
					  SSL_MODE_RELEASE_BUFFERS);
	SSL_CTX_set_client_hello_cb(context, hello_arrived, NULL);
	SSL_CTX_set_psk_find_session_callback(context, find_session);
	SSL_CTX_set_psk_use_session_callback(context, use_session);
	through_seam = must(BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "ferry"));
	BIO_meth_set_read(through_seam, socket_read);
	BIO_meth_set_write(through_seam, socket_write);
	BIO_meth_set_ctrl(through_seam, socket_control);
}

/* The negative errno for an SSL_read() or SSL_write() that moved no bytes. */
static int outcome(struct tls *tls, int result)
{
	int error = SSL_get_error(tls->ssl, result);

	ERR_clear_error();
	if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE)
		return -EAGAIN;
	if (error == SSL_ERROR_ZERO_RETURN || tls->socket_code)
		return tls->socket_code ? tls->socket_code : -EPIPE;
	return SSL_is_init_finished(tls->ssl) ? -EBADMSG : -EKEYREJECTED;
}

static void new_ssl(struct tls *tls)
{
	BIO *bio = must(BIO_new(through_seam));

	SSL_free(tls->ssl);
	tls->ssl = must(SSL_new(context));
	tls->socket_code = 0;
	BIO_set_data(bio, tls);
	BIO_set_init(bio, 1);
	SSL_set_bio(tls->ssl, bio, bio);
	SSL_set_app_data(tls->ssl, tls);
}

/* The next read sends the hello. */
static void begin_as_client(struct tls *tls)
{
	new_ssl(tls);
	SSL_set_ciphersuites(tls->ssl, suite_of(&tls->psk));
	/* Nothing is trusted, so a server cannot show a certificate in place of the key. */
	SSL_set_verify(tls->ssl, SSL_VERIFY_PEER, NULL);
	SSL_set_connect_state(tls->ssl);
}

/* A wrong binder ends the connection, so a client needs a new one for each key that it tries. */
static int try_next_key(struct tls *tls)
{
	if (!tls->secured || tls->key_index + 1 == tls->psk.key_count)
		return -EKEYREJECTED;
	tls->key_index++;
	timer_stop(&tls->leftover);
	begin_as_client(tls);

	int code = stream_reconnect(tls->stream);

	return code ? code : -EAGAIN;
}

/* If a failure follows good bytes, returns the bytes and keeps the failure for the next call. */
static ssize_t tls_receive(struct stream *stream, struct iovec *iov, size_t count)
{
	struct tls *tls = stream->layer;
	size_t total = 0, at = 0;
	int code = 0;

	while (count && !code) {
		int result =
			SSL_read(tls->ssl, (uint8_t *)iov->iov_base + at, (int)(iov->iov_len - at));

		code = result > 0 ? 0 : outcome(tls, result);
		total += (size_t)MAX(result, 0);
		if ((at += (size_t)MAX(result, 0)) == iov->iov_len) {
			iov++;
			count--;
			at = 0;
		}
	}
	if (code == -EKEYREJECTED)
		code = try_next_key(tls);
	if (tls->secured && stream->filled && SSL_is_init_finished(tls->ssl)) {
		tls->secured(stream);
		tls->secured = NULL;
	}
	if (code && code != -EAGAIN)
		tls->socket_code = code;
	if (total && (tls->socket_code || SSL_pending(tls->ssl)))
		timer_start(stream->loop, &tls->leftover, 0);
	return total ? (ssize_t)total : code;
}

/* A record that did not fit is offered again from the same bytes, as OpenSSL requires. */
static ssize_t tls_send(struct stream *stream, struct iovec *iov, size_t count)
{
	struct tls *tls = stream->layer;
	uint8_t record[RECORD_BYTES];
	size_t total = 0, at = 0;

	while (count) {
		size_t length = 0;

		while (count && length < sizeof(record)) {
			size_t step = MIN(iov->iov_len - at, sizeof(record) - length);

			memcpy(record + length, (uint8_t *)iov->iov_base + at, step);
			length += step;
			if ((at += step) == iov->iov_len) {
				iov++;
				count--;
				at = 0;
			}
		}

		int result = SSL_write(tls->ssl, record, (int)length);

		if (result <= 0)
			return total ? (ssize_t)total : outcome(tls, result);
		total += (size_t)result;
		if ((size_t)result < length)
			break;
	}
	return (ssize_t)total;
}

static void tls_close(struct stream *stream)
{
	struct tls *tls = stream->layer;

	if (!tls->socket_code && SSL_is_init_finished(tls->ssl))
		SSL_shutdown(tls->ssl);
	ERR_clear_error();
	timer_stop(&tls->leftover);
	SSL_free(tls->ssl);
	OPENSSL_clear_free(tls, sizeof(*tls));
}

static void read_leftover(struct timer *timer)
{
	stream_ready(container_of(timer, struct tls, leftover)->stream, EPOLLIN);
}

static struct tls *install(struct stream *stream)
{
	static const struct stream_medium medium = { tls_receive, tls_send, tls_close };
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, make_context);

	struct tls *tls = must(OPENSSL_malloc(sizeof(*tls)));

	*tls = (struct tls){ stream, .leftover.expired = read_leftover };
	stream->medium = &medium;
	stream->layer = tls;
	return tls;
}

void tls_accept(struct stream *stream,
		bool (*find)(struct stream *stream, const char *identity, struct tls_psk *psk))
{
	struct tls *tls = install(stream);

	tls->find = find;
	new_ssl(tls);
	SSL_set_msg_callback(tls->ssl, message_passed);
	SSL_set_accept_state(tls->ssl);
}

void tls_connect(struct stream *stream, const struct tls_psk *psk,
		 void (*secured)(struct stream *stream))
{
	struct tls *tls = install(stream);

	tls->psk = *psk;
	tls->secured = secured;
	begin_as_client(tls);
	timer_start(stream->loop, &tls->leftover, 0);
}
