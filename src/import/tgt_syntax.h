/* The syntax of targets.conf: Perl's Config::General 2.65, with the options that tgt-admin sets. */
#pragma once

#include "import/import.h"

/*
 * Fills in `top`. A block is an object, and an option is a list of its values. <kind name> is the
 * block "name" in the block "kind", and blocks of the same name are merged.
 */
int tgt_syntax_read(struct import *import, json_t *top, const char *path, const char *text,
		    struct error *err);
