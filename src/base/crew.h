/* A set of I/O loops, each on its own thread, that new connections are dealt to. */
#pragma once

#include "base/loop.h"

struct crew;

/* At most `size` loops. Each starts when it is first dealt a connection. */
struct crew *crew_create(struct loop *home, unsigned size);

/* A crew of one: `home` itself, with no thread. For clients, tests and the simulator. */
struct crew *crew_create_solo(struct loop *home);

/* Nothing may be left on the loops. */
void crew_destroy(struct crew *crew);

unsigned crew_size(const struct crew *crew);

/* The next of the first `among` loops. Call it on `home`. */
struct loop *crew_deal(struct crew *crew, unsigned among);

/* The CPUs that this process may use. */
unsigned crew_usable_cpus(void);
