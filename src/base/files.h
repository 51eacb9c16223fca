/* Operations on whole files and ranges of files. All of them block. */
#pragma once

#include "base/error.h"

/*
 * Copies a path as a user gave it. A name can end in a space, but far more often a script has CRLF
 * line ends, so white space around it stays only if that file exists. False if empty or too long.
 */
bool file_clean_path(char *out, size_t size, const char *text);

/* Reads a file's first line, trimmed. False if it is missing, empty, too long or in UTF-16. */
bool file_read_line(const char *path, char *out, size_t size);

/* The caller frees `*text`, which has a NUL behind it. -EFBIG past the limit. */
int file_read_whole(const char *path, size_t limit, char **text, size_t *length, struct error *err);

/* Cleans a path, and puts `folder` before it if it is relative. False if it is too long. */
bool file_path_within(char *out, size_t size, const char *folder, const char *text);

/* A relative path comes out below the working directory. The caller frees it. */
char *file_whole_path(const char *path);

/* Makes a folder and its parents, for the owner only, durably. */
int file_make_folders(const char *path, struct error *err);

/*
 * Returns 0 if this user may make or remove an entry at `path`, or else why not. `with_folders`:
 * its missing folders would be made first.
 */
int file_check_creation(const char *path, bool with_folders);

/* Makes the entry of `path` in its folder durable. */
int file_sync_entry(const char *path);

/* After a crash the file holds all of `text` or whatever it held before. */
int file_replace(const char *path, const char *text, struct error *err);

/* The same, for text that depends on the new file. It frees what `compose` returns. */
int file_replace_with(const char *path, char *(*compose)(int fd, const void *context),
		      const void *context, struct error *err);

/* Keeps ferry and QEMU from writing the file, and for a `writer` from reading it too. */
int file_lock(int fd, bool writer, struct error *err);

/* Reading and writing go on after a short transfer. Reading past the end gives -ENODATA. */
int file_read_all(int fd, void *data, size_t length, uint64_t offset);
int file_write_all(int fd, const void *data, size_t length, uint64_t offset);

/* Makes a range of a file or device read as zeros, as a hole if `may_deallocate`. */
int file_zero(int fd, uint64_t offset, uint64_t length, bool may_deallocate);
