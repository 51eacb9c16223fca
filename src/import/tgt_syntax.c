#include "import/tgt_syntax.h"

#include <ctype.h>
#include <dirent.h>
#include <glob.h>
#include <limits.h>
#include <strings.h>
#include <sys/stat.h>

#include "base/files.h"
#include "base/text.h"

#define NESTING_MAX 32 /* Of blocks, and of includes. */
#define SPACE " \t\f\v\n"

/* A block may end in another file than the one in which it began. */
struct reader {
	struct import *import;
	json_t *blocks[NESTING_MAX + 1]; /* The top level, and those that are open. */
	unsigned block_depth, include_depth;
	char outermost[PATH_MAX]; /* Where the first of the open blocks began, and its kind. */
	json_t *files;		  /* Those that have been read. None is read twice. */
	struct error *err;
};

struct file {
	const char *path; /* NULL if its includes are to be skipped. */
	const char *rest;
	unsigned line;
	bool in_comment;
};

static char *trimmed(char *text)
{
	text_trim(text, strlen(text) + 1, text);
	return text;
}

/* The next line without its end, or NULL after the last. The caller frees it. */
static char *next_line(struct file *file)
{
	const char *text = file->rest;
	size_t length = strcspn(text, "\r\n");

	if (!*text)
		return NULL;
	file->line++;
	file->rest += length + (text[length] ? 1 + (strncmp(text + length, "\r\n", 2) == 0) : 0);
	return must(strndup(text, length));
}

static char *last_comment_end(char *line)
{
	char *last = NULL;

	for (char *at = line; (at = strstr(at, "*/")); at++)
		last = at;
	return last;
}

/* One of several lines has to open at the start of a line, which leaves an include's pattern alone.
 */
static void strip_comments(char *line, bool *in_comment)
{
	char *open = strstr(line, "/*"), *close = last_comment_end(line);

	if (open && close && close >= open + 2) {
		while (open > line && isspace((uint8_t)open[-1]))
			open--;
		close += 2 + strspn(close + 2, SPACE);
		memmove(open, close, strlen(close) + 1);
	} else if (open == line + strspn(line, SPACE)) {
		*in_comment = true;
	} else if (close) {
		*in_comment = false;
		memmove(line, close + 2, strlen(close + 2) + 1);
	}
	for (char *at = line; *at; at++) {
		if (*in_comment || (*at == '#' && (at == line || at[-1] != '\\'))) {
			*at = '\0';
			break;
		}
	}
}

/* Joins the lines that end in a backslash, without their comments. The caller frees the result. */
static char *next_statement(struct file *file)
{
	char *statement, *line;
	size_t size;
	FILE *out = must(open_memstream(&statement, &size));

	for (bool more = true; more && (line = next_line(file)); free(line)) {
		strip_comments(line, &file->in_comment);

		size_t length = strlen(line);
		bool continued = length && line[length - 1] == '\\' &&
				 (length == 1 || line[length - 2] != '\\');

		line[length - continued] = '\0';
		fputs(line + strspn(line, SPACE), out);
		more = continued || file->in_comment;
	}
	fclose(out);
	return trimmed(statement);
}

/* The lines up to the one that holds only `end`, or NULL if there is none. The caller frees them.
 */
static char *here_document(struct file *file, const char *end)
{
	char *text, *line;
	size_t size;
	FILE *out = must(open_memstream(&text, &size));
	bool ended = false;

	for (; !ended && (line = next_line(file)); free(line)) {
		ended = strcmp(trimmed(line), end) == 0;
		if (!ended)
			fprintf(out, "%s\n", line);
	}
	fclose(out);
	if (ended)
		return trimmed(text);
	free(text);
	return NULL;
}

/* Ends the first word at space or at '=', and returns what follows. */
static char *split(char *line)
{
	char *end = line + strcspn(line, SPACE "="), *value = end + strspn(end, SPACE);

	if (*value == '=')
		value += 1 + strspn(value + 1, SPACE);
	*end = '\0';
	return value;
}

static char *unquoted(char *text, const char *quotes)
{
	size_t length = strlen(text);

	if (length < 2 || !strchr(quotes, *text) || text[length - 1] != *text)
		return text;
	text[length - 1] = '\0';
	return text + 1;
}

static int check_utf8(struct reader *reader, const char *text)
{
	json_t *valid = json_string(text);

	json_decref(valid);
	return valid ? 0 : error_set(reader->err, -EINVAL, "this is not UTF-8");
}

static int refuse_mixture(struct reader *reader, const char *key)
{
	return error_set(reader->err, -EINVAL,
			 "%s is both an option and a block here, which tgt-admin refuses too", key);
}

static int add_option(struct reader *reader, const char *key, char *value)
{
	json_t *block = reader->blocks[reader->block_depth];

	if (check_utf8(reader, value))
		return reader->err->code;
	if (json_is_object(json_object_get(block, key)))
		return refuse_mixture(reader, key);
	value = unquoted(value, "\"");

	char *out = value;

	for (const char *at = value; *at; at++) {
		at += *at == '\\' && at[1] && strchr("$\\\"#", at[1]);
		*out++ = *at;
	}
	*out = '\0';
	import_append(block, key, json_string(value));
	return 0;
}

static int descend(struct reader *reader, json_t **block, const char *key)
{
	if (!json_object_get(*block, key))
		json_object_set_new(*block, key, json_object());
	*block = json_object_get(*block, key);
	return json_is_object(*block) ? 0 : refuse_mixture(reader, key);
}

/* "<kind>", "<kind name>", either with "/" before its end for an empty one, or "</anything>". */
static int take_tag(struct reader *reader, const struct file *file, char *tag)
{
	json_t *block = reader->blocks[reader->block_depth];
	size_t length = strlen(tag);

	if (tag[length - 1] != '>')
		return error_set(reader->err, -EINVAL, "a '>' is missing");
	if (tag[1] == '/' && !reader->block_depth)
		return error_set(reader->err, -EINVAL, "%s ends no block", tag);
	if (tag[1] == '/') {
		reader->block_depth--;
		return 0;
	}
	if (reader->block_depth == NESTING_MAX)
		return error_set(reader->err, -EINVAL, "blocks are nested more than %d deep",
				 NESTING_MAX);

	bool empty = tag[length - 2] == '/';

	tag[length - 1 - empty] = '\0';

	char *kind = trimmed(tag + 1), *name = kind + strcspn(kind, SPACE);

	if (*name)
		*name++ = '\0';
	name = unquoted(trimmed(name), "\"");
	if (descend(reader, &block, unquoted(kind, "\"")) ||
	    (*name && descend(reader, &block, name)))
		return reader->err->code;
	if (!reader->block_depth)
		snprintf(reader->outermost, sizeof(reader->outermost), "%s:%u: <%.80s>",
			 file->path ? file->path : "it", file->line, kind);
	if (!empty)
		reader->blocks[++reader->block_depth] = block;
	return 0;
}

static int read_text(struct reader *reader, const char *path, const char *text);

// NOLINTBEGIN(misc-no-recursion): the depth of includes is limited.
static int include_file(struct reader *reader, const char *path)
{
	char *text;
	size_t length;

	if (json_object_get(reader->files, path))
		return 0;
	if (reader->include_depth == NESTING_MAX)
		return error_set(reader->err, -EINVAL, "includes are nested more than %d deep",
				 NESTING_MAX);
	if (file_read_whole(path, IMPORT_BYTES_MAX, &text, &length, reader->err))
		return reader->err->code;
	reader->include_depth++;

	int code = import_check_text(path, text, length, reader->err);

	if (!code)
		code = read_text(reader, path, text);
	reader->include_depth--;
	free(text);
	return code;
}

static bool has_type(const char *path, mode_t type)
{
	struct stat about;

	return stat(path, &about) == 0 && (about.st_mode & S_IFMT) == type;
}

/* Hidden files count too. */
static int include_folder(struct reader *reader, const char *folder)
{
	struct dirent **entries;
	char path[PATH_MAX];
	int count = scandir(folder, &entries, NULL, alphasort), code = 0;

	if (count < 0)
		return error_set(reader->err, -errno, "cannot read %s: %s", folder,
				 strerror(errno));
	for (int i = 0; i < count; i++) {
		if (!code && file_path_within(path, sizeof(path), folder, entries[i]->d_name) &&
		    has_type(path, S_IFREG))
			code = include_file(reader, path);
		free(entries[i]);
	}
	free((void *)entries);
	return code;
}

static int include(struct reader *reader, const char *pattern, bool optional)
{
	glob_t found = { 0 };

	if (*pattern != '/')
		import_lose(reader->import,
			    "where tgt-admin looks for %s, which is in its working directory: "
			    "import has looked in its own",
			    pattern);
	if (!optional && !strpbrk(pattern, "*?[{\\"))
		return (has_type(pattern, S_IFDIR) ? include_folder : include_file)(reader,
										    pattern);

	int code = glob(pattern, GLOB_BRACE, NULL, &found) == GLOB_NOSPACE
			   ? error_set(reader->err, -ENOMEM, "%s matches too much", pattern)
			   : 0;

	for (size_t i = 0; i < found.gl_pathc && !code; i++)
		if (has_type(found.gl_pathv[i], S_IFREG))
			code = include_file(reader, found.gl_pathv[i]);
	globfree(&found);
	return code;
}

static int take_statement(struct reader *reader, struct file *file, char *statement)
{
	if (check_utf8(reader, statement))
		return reader->err->code;
	if (*statement == '<')
		return take_tag(reader, file, statement);

	char *value = split(statement);
	bool optional = strcasecmp(statement, "includeoptional") == 0;

	if (*value && (optional || strcasecmp(statement, "include") == 0))
		return file->path ? include(reader, unquoted(value, "\"'"), optional) : 0;
	if (strncmp(value, "<<", 2) != 0 || !value[2])
		return add_option(reader, statement, value);

	char *document = here_document(file, trimmed(value + 2));
	int code = document ? add_option(reader, statement, document)
			    : error_set(reader->err, -EINVAL,
					"the file ends inside the here-document of %s", statement);

	free(document);
	return code;
}

static int read_text(struct reader *reader, const char *path, const char *text)
{
	struct file file = { path, .rest = import_skip_mark(text) };
	char where[PATH_MAX];
	int code = 0;

	if (path)
		json_object_set_nocheck(reader->files, path, json_true());
	while (*file.rest && !code) {
		char *statement = next_statement(&file);

		code = *statement ? take_statement(reader, &file, statement) : 0;
		free(statement);
	}
	snprintf(where, sizeof(where), "%s:%u", path ? path : "it", file.line);
	return code ? error_prefix(reader->err, where) : 0;
}
// NOLINTEND(misc-no-recursion)

int tgt_syntax_read(struct import *import, json_t *top, const char *path, const char *text,
		    struct error *err)
{
	struct reader reader = { import, { top }, .files = json_object(), .err = err };
	int code = read_text(&reader, path, text);

	json_decref(reader.files);
	return !code && reader.block_depth
		       ? error_set(err, -EINVAL, "%s has no end", reader.outermost)
		       : code;
}
