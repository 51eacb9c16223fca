#include "auth/access.h"

#include <strings.h>

#include "base/text.h"

#define NAME_BYTES 224 /* Both NVMe and iSCSI stop at 223. */

struct access_entry {
	enum access_type type;
	struct address network;
	unsigned bits;
	enum access_name kind;
	char name[NAME_BYTES];
	struct credentials *credentials;
};

static int parse_network(struct access_entry *entry, char *text, struct error *err)
{
	char *slash = strchr(text, '/');
	uint64_t bits;

	if (slash)
		*slash = '\0';
	if (!address_parse(&entry->network, text))
		return error_set(err, -EINVAL,
				 "'%s' is not 'any', an address, a network like 192.0.2.0/24, an "
				 "NQN or an IQN",
				 text);
	bits = address_bits(&entry->network);
	if (slash && text_parse_number(slash + 1, 0, bits, &bits, err))
		return error_prefix(err, "the prefix length");
	/* As an entry it would match nobody, which cannot be what was meant. */
	if (!slash && address_is_wildcard(&entry->network))
		return error_set(err, -EINVAL, "no host has the address %s; write 'any'", text);
	entry->type = ACCESS_NETWORK;
	entry->bits = (unsigned)bits;

	/* A digit lost from the prefix length would otherwise admit far more hosts, unnoticed. */
	struct address network = address_network(&entry->network, entry->bits);

	if (!address_same_host(&network, &entry->network))
		return error_set(err, -EINVAL,
				 "'%s' has host bits set; write %s/%u for that whole network, or "
				 "%s for the one address",
				 entry->name, address_host_text(&network).text, entry->bits,
				 address_host_text(&entry->network).text);
	return 0;
}

static bool begins(const char *text, const char *prefix)
{
	return strncasecmp(text, prefix, strlen(prefix)) == 0;
}

enum access_name access_name_kind(const char *text)
{
	if (begins(text, "iqn.") || begins(text, "eui.") || begins(text, "naa."))
		return ACCESS_IQN;
	return begins(text, "nqn.") ? ACCESS_NQN : ACCESS_NAMELESS;
}

static int parse_entry(struct access_entry *entry, const char *who, struct error *err)
{
	char text[NAME_BYTES];

	if (!text_trim(entry->name, sizeof(entry->name), who))
		return error_set(err, -EINVAL, "a host's name has at most %d bytes",
				 NAME_BYTES - 1);
	entry->kind = access_name_kind(entry->name);
	if (strpbrk(entry->name, ", ") && entry->kind != ACCESS_NQN)
		return error_set(err, -EINVAL, "'%s' names several hosts; give each on its own",
				 who);
	text_copy(text, sizeof(text), entry->name);
	if (strcasecmp(text, "any") == 0)
		entry->type = ACCESS_ANY;
	else if (entry->kind == ACCESS_NAMELESS)
		return parse_network(entry, text, err);
	return 0;
}

static struct access_pattern pattern_of(const struct access_entry *entry)
{
	return (struct access_pattern){ entry->type, &entry->network, entry->bits, entry->kind,
					entry->name };
}

int access_add(struct access_list *list, const char *who, struct credentials *credentials,
	       struct error *err)
{
	struct access_entry entry = { .type = ACCESS_NAME, .credentials = credentials };

	if (parse_entry(&entry, who, err)) {
		free(credentials);
		return err->code;
	}
	list->entries = must(reallocarray(list->entries, list->count + 1, sizeof(entry)));
	list->entries[list->count++] = entry;
	access_index_add(&list->index, pattern_of(&entry), credentials);
	return 0;
}

bool access_same_entry(const char *a, const char *b)
{
	struct access_entry one = { .type = ACCESS_NAME }, other = one;
	struct error err;

	if (parse_entry(&one, a, &err) || parse_entry(&other, b, &err) || one.type != other.type)
		return false;
	return one.type == ACCESS_NETWORK
		       ? one.bits == other.bits && address_same_host(&one.network, &other.network)
		       : strcasecmp(one.name, other.name) == 0;
}

struct access_list *access_create(void)
{
	return access_hold(NEW(struct access_list));
}

struct access_list *access_hold(struct access_list *list)
{
	if (list)
		list->references++;
	return list;
}

void access_drop(struct access_list *list)
{
	if (!list || --list->references)
		return;
	for (size_t i = 0; i < list->count; i++) {
		access_index_remove(&list->index, pattern_of(&list->entries[i]));
		free(list->entries[i].credentials);
	}
	free(list->entries);
	free(list->credentials);
	free(list);
}

bool access_has_only_names(const struct access_list *list)
{
	for (size_t i = 0; i < list->count; i++)
		if (list->entries[i].type != ACCESS_NAME)
			return false;
	return list->count;
}

const char *access_entry_text(const struct access_list *list, size_t index, bool *has_secrets)
{
	*has_secrets = list->entries[index].credentials || list->credentials;
	return list->entries[index].name;
}

static bool same_credentials(const struct credentials *a, const struct credentials *b)
{
	return a && b ? memcmp(a, b, sizeof(*a)) == 0 : a == b;
}

bool access_equal(const struct access_list *a, const struct access_list *b)
{
	if (!a || !b || a == b)
		return a == b;
	for (size_t i = 0; a->count == b->count && i < a->count; i++)
		if (strcmp(a->entries[i].name, b->entries[i].name) != 0 ||
		    !same_credentials(a->entries[i].credentials, b->entries[i].credentials))
			return false;
	return a->count == b->count && a->closed == b->closed &&
	       same_credentials(a->credentials, b->credentials);
}

static bool admits_everyone(const struct access_list *list)
{
	return !list->count && !list->closed;
}

bool access_admits(const struct access_list *list, const struct address *peer,
		   enum access_name kind, const char *name)
{
	return admits_everyone(list) || access_index_find(&list->index, peer, kind, name, NULL);
}

bool access_admits_unproven(const struct access_list *list, enum access_name kind,
			    access_proof_fn *proves, bool all_hosts)
{
	for (size_t i = 0; i < list->count; i++) {
		const struct access_entry *entry = &list->entries[i];

		if ((entry->type != ACCESS_NAME || entry->kind == kind) &&
		    (entry->credentials ? !proves(entry->credentials) : all_hosts))
			return true;
	}
	return all_hosts && admits_everyone(list);
}

void access_union_add(struct access_index *index, const struct access_list *list)
{
	if (list && admits_everyone(list))
		access_index_add(index, (struct access_pattern){ .type = ACCESS_ANY }, NULL);
	for (size_t i = 0; list && i < list->count; i++)
		access_index_add(index, pattern_of(&list->entries[i]), NULL);
}

void access_union_remove(struct access_index *index, const struct access_list *list)
{
	if (list && admits_everyone(list))
		access_index_remove(index, (struct access_pattern){ .type = ACCESS_ANY });
	for (size_t i = 0; list && i < list->count; i++)
		access_index_remove(index, pattern_of(&list->entries[i]));
}

void access_credentials(const struct access_list *list, const struct address *peer,
			enum access_name kind, const char *name, struct credentials *out)
{
	const void *of_entry;

	access_index_find(&list->index, peer, kind, name, &of_entry);
	credentials_override(out, list->credentials);
	credentials_override(out, of_entry);
}
