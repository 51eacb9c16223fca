/* Recognises disk images whose bytes are not the bytes of the disk that they hold. */
#pragma once

/*
 * Returns "qcow2", "VMDK" or "VHDX" if the file or device begins as such an image does. Returns
 * NULL for a raw image, and for one that cannot be read. It blocks, leaves the file offset alone,
 * and works on a descriptor opened with O_DIRECT.
 */
const char *image_format_of(int fd);
