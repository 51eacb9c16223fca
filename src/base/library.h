/* Loads a library that few runs need, so that the others neither wait for it nor depend on it. */
#pragma once

#include <dlfcn.h>

#include "base/error.h"

/* A member of a struct of calls, with the name and the type that the library's header gives it. */
#define LIBRARY_MEMBER(name) \
	__typeof__(name) *name; // NOLINT(bugprone-macro-parentheses): it is declared.
#define LIBRARY_LOOK_UP(name) complete = complete && (calls->name = dlsym(library, #name));

/* Fills that struct, whose members `CALLS(EACH)` lists. Evaluates to 0, or to the error's code. */
#define library_load(table, CALLS, file, remedy, err)                                           \
	({                                                                                      \
		__typeof__(table) calls = (table);                                              \
		void *library = dlopen(file, RTLD_NOW | RTLD_NODELETE);                         \
		bool complete = library;                                                        \
		CALLS(LIBRARY_LOOK_UP)                                                          \
		complete ? 0                                                                    \
			 : error_set(err, -ELIBACC, "cannot load %s (%s); %s", file, dlerror(), \
				     remedy);                                                   \
	})
