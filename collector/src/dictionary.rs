//! The fleet's list of series, against which values are packed. It only grows, so it can be cached.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use foldhash::fast::RandomState;
use prost::Message;
use roofwatch_model::{Measurement, Roofline};
use roofwatch_proto::v1;

use crate::{
    locked,
    pack::{
        Value,
        number::{from_code, to_code},
    },
    store::{Error, Sql, Store, params},
};

/// So that one host with runaway names cannot fill the list for the others.
pub const NEW_SERIES_PER_HOST: i64 = 2048;

pub struct Series {
    pub description: v1::Series,
    /// None for a scope that only a later release knows. Such values are stored, and wait for it.
    template: Option<Measurement>,
    pub coder: Coder,
    pub is_roof: bool,
}

#[derive(Clone, Copy)]
pub struct Coder {
    pub id: u32,
    typical: i32,
    typical_per_cycle: i32,
}

impl Coder {
    pub fn encode(self, body: &v1::Body, index: usize) -> Value {
        let per_cycle = Some(body.per_cycle[index]).filter(|per_cycle| per_cycle.is_finite());
        Value {
            series: self.id,
            at: body.at[index],
            threads: body.threads[index],
            load: body.load[index],
            value: to_code(body.value[index]) - self.typical,
            per_cycle: per_cycle.map(|per_cycle| to_code(per_cycle) - self.typical_per_cycle),
        }
    }

    pub fn value(self, difference: i32) -> f64 {
        from_code(self.typical.saturating_add(difference))
    }

    pub fn per_cycle(self, value: &Value) -> Option<f64> {
        value.per_cycle.map(|difference| from_code(self.typical_per_cycle.saturating_add(difference)))
    }
}

impl Series {
    pub fn measurement(&self, value: &Value) -> Option<Measurement> {
        let mut m = self.template.clone()?;
        (m.place, m.load) = (v1::Body::place(m.place, value.at), v1::Body::load(value.load));
        (m.value, m.per_cycle, m.threads) =
            (self.coder.value(value.value), self.coder.per_cycle(value), value.threads);
        Some(m)
    }

    pub fn is_per_core(&self) -> bool {
        self.description.scope == "core"
    }
}

/// The list as it was at one moment.
#[derive(Clone, Default)]
pub struct Listing {
    by_id: HashMap<u32, Arc<Series>, RandomState>,
    by_description: HashMap<Vec<u8>, Coder>,
}

impl Listing {
    pub fn get(&self, id: u32) -> Option<&Series> {
        self.by_id.get(&id).map(|series| &**series)
    }

    pub fn all(&self) -> impl Iterator<Item = &Series> {
        self.by_id.values().map(|series| &**series)
    }

    pub fn coders(&self, layout: &v1::Layout) -> Option<Vec<Coder>> {
        layout.series.iter().map(|series| self.by_description.get(&series.encode_to_vec()).copied()).collect()
    }
}

#[derive(Default)]
pub struct Dictionary(Mutex<Arc<Listing>>);

impl Dictionary {
    /// Holds every series of every report that this transaction's arrivals name.
    pub fn current(&self, sql: &mut dyn Sql) -> Result<Arc<Listing>, Error> {
        let cached = self.cached();
        if sql.number("SELECT COUNT(*) FROM series", params![])? as usize <= cached.by_id.len() {
            return Ok(cached);
        }
        let mut listing = Listing::clone(&cached);
        sql.each(
            "SELECT id, description, typical, typical_per_cycle FROM series",
            params![],
            &mut |mut row| {
                let coder = Coder {
                    id: row.int(0) as u32,
                    typical: row.int(2) as i32,
                    typical_per_cycle: row.int(3) as i32,
                };
                if cached.get(coder.id).is_none() {
                    let description = v1::Series::decode(row.blob(1)).map_err(Error::damaged)?;
                    let template = description.template();
                    let series = Series {
                        is_roof: template.as_ref().is_some_and(Roofline::uses),
                        template,
                        description,
                        coder,
                    };
                    listing.by_id.insert(coder.id, Arc::new(series));
                    listing.by_description.insert(row.take_blob(1), coder);
                }
                Ok(())
            },
        )?;
        let listing = Arc::new(listing);
        *locked(&self.0) = listing.clone();
        Ok(listing)
    }

    pub fn cached(&self) -> Arc<Listing> {
        locked(&self.0).clone()
    }

    /// Lists a layout's new series, with this body's values as their typical ones. They are
    /// committed on their own, so that no report on a data server can outlive them.
    /// None if the host has brought too many.
    pub fn register(
        &self,
        store: &Store,
        host: i64,
        layout: &v1::Layout,
        body: &v1::Body,
    ) -> Result<Option<Vec<Coder>>, Error> {
        let listing = store.read(|sql| self.current(sql))?;
        let described = layout.series.iter().map(Message::encode_to_vec).enumerate();
        let new: Vec<_> =
            described.filter(|(_, description)| !listing.by_description.contains_key(description)).collect();
        let mut cells = Vec::new();
        for (position, description) in &new {
            let index = body.series.iter().position(|&series| series as usize == *position);
            let typical = |column: &[f64]| index.map_or(0, |index| i64::from(to_code(column[index])));
            cells.extend(params![&description[..], typical(&body.value), typical(&body.per_cycle), host]);
        }
        if !new.is_empty() {
            store.write(|sql| {
                let brought =
                    sql.number("SELECT COUNT(*) FROM series WHERE first_host = $1", params![host])?;
                if brought + new.len() as i64 > NEW_SERIES_PER_HOST {
                    return Ok(());
                }
                sql.insert_new(
                    "series",
                    &["description", "typical", "typical_per_cycle", "first_host"],
                    &cells,
                )
            })?;
        }
        Ok(store.read(|sql| self.current(sql))?.coders(layout))
    }
}
