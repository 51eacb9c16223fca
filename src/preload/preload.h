/* The program's descriptors that stand for ferry's streams, listeners and epoll sets. */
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
 * The preload's counterpart of an open file description. A stream's own descriptor is a TCP socket
 * that was never connected: it keeps the flags and options, and a call that bypasses the preload
 * fails on it. The memory is reused and never freed, so it can be looked up without a lock.
 */
struct file {
	atomic_uint users; /* References: descriptors, and calls under way. */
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
	/* A listener's address, if the embedded iWARP has taken its real socket. */
	struct address address;
	struct file *next_spare;
};

/* files.c */
struct file *file_create(enum file_kind kind, struct waitable *waitable);

/* Makes `fd` refer to `file`, or to nothing if that is NULL. Takes its own reference. */
void file_install(int fd, struct file *file);

/* file_get() and file_revive() return a reference for file_put(), or NULL. */
struct file *file_get(int fd, unsigned kinds);
struct file *file_revive(struct file *file, uint64_t serial);
void file_put(struct file *file);
bool file_known(int fd);

/* Turns a negative errno into the C library's -1 and errno. */
static inline ssize_t returned(ssize_t result)
{
	if (result >= 0)
		return result;
	errno = (int)-result;
	return -1;
}

/* epoll.c */
/* Takes over `fd`, which has just become a file, in any set that watches it. */
void epoll_adopt(int fd);
void epoll_set_destroy(struct epoll_set *set);

/* options.c */
void options_apply(int fd, struct sock *sock);
void options_inherit(int listener, int fd);
int number_option(int fd, int level, int name); /* Returns 0 if `fd` has no such option. */
bool is_tcp_socket(int fd, int *family);
int give_address(const struct address *address, int family, struct sockaddr *out,
		 socklen_t *length);

/* stdio.c */
void stdio_adopt(int fd); /* Redirects stdin or stdout, if `fd` is one of them. */

/* poll.c: a NULL or negative time-out becomes WAIT_FOREVER. */
uint64_t timespec_ns(const struct timespec *timeout);
uint64_t milliseconds_ns(int ms);
