#include "auth/access.h"

#include <strings.h>

#include "base/text.h"

#define NAME_BYTES 224 /* Both NVMe and iSCSI stop at 223. */

struct access_entry {
	enum {
		ENTRY_ANY,
		ENTRY_NETWORK,
		ENTRY_NAME
	} type;
	struct address network;
	unsigned bits;
	enum access_name kind;
	char name[NAME_BYTES];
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
	entry->type = ENTRY_NETWORK;
	entry->bits = (unsigned)bits;
	return 0;
}

static bool begins(const char *text, const char *prefix)
{
	return strncasecmp(text, prefix, strlen(prefix)) == 0;
}

int access_add(struct access_list *list, const char *who, struct error *err)
{
	struct access_entry entry = { .type = ENTRY_NAME };

	if (!text_trim(entry.name, sizeof(entry.name), who))
		return error_set(err, -EINVAL, "a host's name has at most %d bytes",
				 NAME_BYTES - 1);
	if (strpbrk(entry.name, ", ") && !begins(entry.name, "nqn."))
		return error_set(err, -EINVAL, "'%s' names several hosts; give each on its own",
				 who);
	if (strcasecmp(entry.name, "any") == 0)
		entry.type = ENTRY_ANY;
	else if (begins(entry.name, "nqn."))
		entry.kind = ACCESS_NQN;
	else if (begins(entry.name, "iqn.") || begins(entry.name, "eui.") ||
		 begins(entry.name, "naa."))
		entry.kind = ACCESS_IQN;
	else if (parse_network(&entry, entry.name, err))
		return err->code;
	list->entries = must(reallocarray(list->entries, list->count + 1, sizeof(entry)));
	list->entries[list->count++] = entry;
	return 0;
}

void access_free(struct access_list *list)
{
	free(list->entries);
	*list = (struct access_list){ 0 };
}

static bool matches(const struct access_entry *entry, const struct address *peer,
		    enum access_name kind, const char *name)
{
	if (entry->type == ENTRY_NETWORK)
		return address_in_network(peer, &entry->network, entry->bits);
	/* A host states its own name, so ignoring case admits nobody who could not get in anyway.
	 */
	if (entry->type == ENTRY_NAME)
		return entry->kind == kind && (!name || strcasecmp(entry->name, name) == 0);
	return true;
}

bool access_admits(const struct access_list *list, const struct address *peer,
		   enum access_name kind, const char *name)
{
	for (size_t i = 0; i < list->count; i++)
		if (matches(&list->entries[i], peer, kind, name))
			return true;
	return list->count == 0;
}

void access_credentials(const struct access_list *list, const struct address *peer,
			enum access_name kind, const char *name, struct credentials *out)
{
	*out = list->credentials ? *list->credentials : (struct credentials){ 0 };
}
