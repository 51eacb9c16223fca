#include "server/state_socket.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

struct sockaddr_un state_socket_address(int folder, const char *name)
{
	struct sockaddr_un address = { AF_UNIX, "" };

	snprintf(address.sun_path, sizeof(address.sun_path), "/proc/self/fd/%d/%s", folder, name);
	return address;
}

/* A crash leaves a socket behind, and a copy of the folder may have an empty file for it. */
static bool holds_data(int folder, const char *name)
{
	struct stat about;

	return !fstatat(folder, name, &about, 0) && !S_ISSOCK(about.st_mode) &&
	       !(S_ISREG(about.st_mode) && !about.st_size);
}

void state_socket_adopt(struct state_socket *own, int folder, int fd)
{
	own->is_open = fd >= 0;
	own->folder = folder;
	acceptor_init(&own->acceptor, fd);
}

int state_socket_open(struct state_socket *own, int folder, const char *state_dir,
		      struct error *err)
{
	struct sockaddr_un address = state_socket_address(folder, own->name);

	if (holds_data(folder, own->name))
		return error_set(err, -EEXIST,
				 "cannot listen on %s/%s: it is no socket; move it away", state_dir,
				 own->name);
	unlinkat(folder, own->name, 0);

	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	state_socket_adopt(own, folder, fd);
	/* Nobody can connect before it listens, and by then it is the owner's alone. */
	if (fd >= 0 && !bind(fd, (struct sockaddr *)&address, sizeof(address)) &&
	    !fchmodat(folder, own->name, 0600, 0) && !listen(fd, SOMAXCONN))
		return 0;
	error_format(err, -EIO, "cannot listen on %s/%s: %s", state_dir, own->name,
		     strerror(errno));
	state_socket_close(own);
	return err->code;
}

void state_socket_start(struct state_socket *own)
{
	if (own->is_open)
		acceptor_start(&own->acceptor);
}

void state_socket_stop(struct state_socket *own)
{
	acceptor_stop(&own->acceptor);
}

void state_socket_close(struct state_socket *own)
{
	if (!own->is_open)
		return;
	own->is_open = false;
	unlinkat(own->folder, own->name, 0);
	close(own->acceptor.listener.fd);
}
