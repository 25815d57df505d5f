//! The right to run detection, which one collector holds at a time.
//!
//! Clocks only decide when another collector tries to take over. Safety rests on the fence: each
//! write checks it in its own transaction, so a holder that was replaced can commit nothing.

use std::{sync::Arc, time::Instant};

use crate::{
    Shared, now_ms,
    store::{Error, Sql, params},
};

pub struct Lease {
    shared: Arc<Shared>,
    fence: i64,
    renewed: Instant,
}

impl Lease {
    /// `own_fence` is that of the last lease that this collector held, which it need not wait out.
    pub fn acquire(shared: &Arc<Shared>, own_fence: &mut i64) -> Result<Option<Self>, Error> {
        let take = "UPDATE lease SET fence = fence + 1, held_until = $1 WHERE held_until < $2 OR fence = $3
                    RETURNING fence";
        let row =
            shared.store.write(|sql| sql.first(take, params![shared.term_end(), now_ms(), *own_fence]))?;
        Ok(row.map(|row| {
            *own_fence = row.int(0);
            Self { shared: shared.clone(), fence: *own_fence, renewed: Instant::now() }
        }))
    }

    pub fn needs_renewal(&self) -> bool {
        self.renewed.elapsed() > self.shared.term() / 4
    }

    /// Also renews the lease.
    pub fn write<T>(&mut self, work: impl FnOnce(&mut dyn Sql) -> Result<T, Error>) -> Result<T, Error> {
        self.renewed = Instant::now();
        let renew = "UPDATE lease SET held_until = $1 WHERE fence = $2";
        self.shared.store.write(|sql| {
            match sql.execute(renew, params![self.shared.term_end(), self.fence])? {
                0 => Err(Error::LeaseLost),
                _ => work(sql),
            }
        })
    }

    pub fn release(mut self) -> Result<(), Error> {
        self.write(|sql| sql.execute("UPDATE lease SET held_until = 0", params![])).map(drop)
    }
}
