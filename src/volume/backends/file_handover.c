/* A file or a device in an upgrade. Its lock, and O_EXCL, belong to the description that travels.
 */
#include <sys/sysmacros.h>

#include "volume/backends/file.h"

json_t *file_backend_offer(const struct file_backend *file, struct handover *handover)
{
	const struct file_watch *watch = &file->watch;

	return must(json_pack(
		"{so sb sI so* s[II] sI sb sb s[II]}", "fd", handover_put_fd(handover, file->fd),
		"device", file->is_device, "size_bytes", (json_int_t)watch->least_bytes, "path",
		handover_put_text(handover, watch->path), "device_number",
		(json_int_t)major(watch->device_number), (json_int_t)minor(watch->device_number),
		"inode", (json_int_t)watch->inode, "punches_holes", file->backend.discard_zeroes,
		"reads_nowait", file->reads_nowait, "found_modified",
		(json_int_t)file->found_modified.tv_sec, (json_int_t)file->found_modified.tv_nsec));
}

int file_backend_open_offered(struct file_backend **out, const json_t *offered,
			      struct handover *handover, const struct file_options *options,
			      struct error *err)
{
	json_int_t size_bytes, numbers[2], inode, modified[2];
	int is_device, punches_holes, reads_nowait;
	json_t *fd, *path = NULL;

	if (handover_unpack(offered, "a file", err, "{so sb sI s?o s[II] sI sb sb s[II]}", "fd",
			    &fd, "device", &is_device, "size_bytes", &size_bytes, "path", &path,
			    "device_number", &numbers[0], &numbers[1], "inode", &inode,
			    "punches_holes", &punches_holes, "reads_nowait", &reads_nowait,
			    "found_modified", &modified[0], &modified[1]))
		return err->code;

	const char *place = handover_text(handover, path);
	struct file_facts facts = { -1, is_device, (uint64_t)size_bytes };

	if (size_bytes <= 0 || (path && !place) || (facts.fd = handover_take_fd(handover, fd)) < 0)
		return handover_refuse("a file", err);

	struct file_backend *file = file_backend_create(&facts, options);

	file->is_on_standby = true;
	file->found_modified = (struct timespec){ (time_t)modified[0], (long)modified[1] };
	file->backend.discard_zeroes = punches_holes;
	file->reads_nowait = reads_nowait;
	file->watch.path = place ? must(strdup(place)) : NULL;
	file->watch.device_number = makedev((unsigned)numbers[0], (unsigned)numbers[1]);
	file->watch.inode = (uint64_t)inode;
	file_backend_prepare_io(file);
	*out = file;
	return 0;
}
