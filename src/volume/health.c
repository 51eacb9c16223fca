#include "volume/health.h"

const struct backing_state_text backing_state_texts[] = {
	[BACKING_OK] = { "ok", NULL },
	[BACKING_RENAMED] = { "renamed",
			      "its file has been renamed or moved; hosts are still served from it, "
			      "but a restart will not find it; move it back, or change the "
			      "source" },
	[BACKING_REPLACED] = { "replaced",
			       "its file has been replaced by another, so writes and flushes fail; "
			       "put the file back, or remove the volume and add it again" },
	[BACKING_DELETED] = { "deleted",
			      "its file has been deleted or moved to another file system, so "
			      "writes "
			      "and flushes fail; 'ferry copy' can still save its data; then remove "
			      "the volume and add it again" },
	[BACKING_GONE] = { "gone", "its device or file system has gone, so all I/O fails; bring it "
				   "back, then remove the volume and add it again" },
	[BACKING_CUT] = { "cut",
			  "its source has been cut short, so data is lost and all I/O fails; "
			  "restore the source, then remove the volume and add it again" },
};
