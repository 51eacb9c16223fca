/* The program's descriptors that stand for something of ours. */
#pragma once

#include "socket/descriptors.h"
#include "socket/socket.h"

#include <stdarg.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/select.h>

/* NOLINTNEXTLINE(bugprone-macro-parentheses): they are a type and a parameter list. */
#define CALL(type, name, parameters, arguments) type hook_##name parameters;
#include "preload/calls.h"
#undef CALL

enum file_kind {
	FILE_STREAM = 1,
	FILE_LISTENER = 2,
	FILE_EPOLL = 4,
	FILE_ANY = 7
};

/*
 * What an open file description is to the kernel. A stream's own descriptor is a TCP socket that
 * was never connected: it keeps the flags and options, and a call that gets round us fails on it.
 * The memory is reused and never freed, so it can be looked up without a lock.
 */
struct file {
	atomic_uint users; /* Descriptors, and calls under way. */
	atomic_uint descriptors;
	_Atomic uint64_t serial;
	enum file_kind kind;
	struct waitable *waitable;
	union {
		struct sock *sock;
		struct sock_listener *listener;
		struct epoll_set *set;
	};
	bool connecting; /* No connect() has reported the outcome yet. */
	int family;
	struct address address; /* Of a listener whose own socket the embedded iWARP has taken. */
	struct file *next_spare;
};

/* files.c */
struct file *file_create(enum file_kind kind, struct waitable *waitable);

/* Gives `fd` that file, or with NULL none, in place of any that it had. It takes a use of its own.
 */
void file_install(int fd, struct file *file);

/* Both give a use, or NULL. */
struct file *file_get(int fd, unsigned kinds);
struct file *file_revive(struct file *file, uint64_t serial);
void file_put(struct file *file);
bool file_known(int fd);

/* Sets errno if the result is negative. */
static inline ssize_t returned(ssize_t result)
{
	if (result >= 0)
		return result;
	errno = (int)-result;
	return -1;
}

/* epoll.c */
void epoll_adopt(int fd); /* It has just become ours, and may be in a set already. */
void epoll_set_destroy(struct epoll_set *set);

/* options.c */
void options_apply(int fd, struct sock *sock);
void options_inherit(int listener, int fd);
int number_option(int fd, int level, int name); /* 0 if it has none. */
bool is_tcp_socket(int fd, int *family);
int give_address(const struct address *address, int family, struct sockaddr *out,
		 socklen_t *length);

/* stdio.c */
void stdio_adopt(int fd); /* If it is a standard one. */

/* poll.c: WAIT_FOREVER for NULL, or for a negative number. */
uint64_t timespec_ns(const struct timespec *timeout);
uint64_t milliseconds_ns(int ms);
