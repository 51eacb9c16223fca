/* stdio calls the kernel directly, so a FILE on a socket has to go through fopencookie(). */
#include "preload/preload.h"

#include <unistd.h>

static ssize_t cookie_read(void *cookie, char *data, size_t length)
{
	return hook_read((int)(intptr_t)cookie, data, length);
}

static ssize_t cookie_write(void *cookie, const char *data, size_t length)
{
	size_t done = 0;

	for (ssize_t count; done < length && (count = hook_write((int)(intptr_t)cookie, data + done,
								 length - done)) > 0;)
		done += (size_t)count;
	return (ssize_t)done;
}

static int cookie_seek(void *cookie, off64_t *offset, int whence)
{
	return (*offset = lseek((int)(intptr_t)cookie, *offset, whence)) < 0 ? -1 : 0;
}

static int cookie_close(void *cookie)
{
	return hook_close((int)(intptr_t)cookie);
}

static FILE *open_cookie(int fd, const char *mode)
{
	FILE *stream = fopencookie(
		(void *)(intptr_t)fd, mode,
		(cookie_io_functions_t){ cookie_read, cookie_write, cookie_seek, cookie_close });

	if (stream)
		stream->_fileno = fd; /* For fileno(). */
	return stream;
}

/* Wraps every TCP socket, since it may be connected later. */
FILE *hook_fdopen(int fd, const char *mode)
{
	int family;

	return is_tcp_socket(fd, &family) ? open_cookie(fd, mode) : fdopen(fd, mode);
}

void stdio_adopt(int fd)
{
	static bool adopted[STDERR_FILENO];

	if (fd >= STDERR_FILENO || adopted[fd])
		return;

	FILE *stream = open_cookie(fd, fd == STDIN_FILENO ? "r" : "w");

	adopted[fd] = stream;
	if (stream)
		*(fd == STDIN_FILENO ? &stdin : &stdout) = stream;
}

int hook_vdprintf(int fd, const char *format, va_list arguments)
{
	char *text;

	if (!file_known(fd))
		return vdprintf(fd, format, arguments);

	int length = vasprintf(&text, format, arguments);

	if (length < 0)
		return length;
	if (cookie_write((void *)(intptr_t)fd, text, (size_t)length) != length)
		length = -1;
	free(text);
	return length;
}
