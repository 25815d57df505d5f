//! Carries out what operators ask.

use std::{sync::Arc, time::Duration};

use roofwatch_model::alert::Receipt;
use roofwatch_proto::{secret, v1};
use tokio::time::Instant;
use tonic::{Request, Response, Status};

use crate::{
    Shared,
    access::Role,
    judge::Task,
    now_ms,
    query::{Filter, Wanted, find_host, list_hosts},
    store::{Error, Sql, params},
    to_json,
};

/// Long enough for another collector to take over detection.
const PATIENCE: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(50);

pub struct Service(pub Arc<Shared>);

/// Leaves a task for whichever collector runs detection.
fn post(sql: &mut dyn Sql, task: &Task) -> Result<i64, Error> {
    let id = secret::random_id() as i64;
    sql.execute(
        "INSERT INTO orders VALUES ($1, $2, $3, $4)",
        params![id, now_ms(), &to_json(task)[..], &b""[..]],
    )?;
    Ok(id)
}

impl Service {
    async fn wait_for_answer(&self, id: i64) -> Result<Receipt, Status> {
        let (store, deadline) = (&self.0.store, Instant::now() + PATIENCE);
        let answered = "SELECT COUNT(*) FROM orders WHERE id = $1 AND length(answer) > 0";
        while Instant::now() < deadline
            && store.call(move |store| store.read(|sql| sql.number(answered, params![id]))).await? == 0
        {
            tokio::time::sleep(POLL).await;
        }
        let take = "DELETE FROM orders WHERE id = $1 RETURNING answer";
        let row = store.call(move |store| store.write(|sql| sql.first(take, params![id]))).await?;
        let answer = row.and_then(|row| serde_json::from_slice::<Result<Receipt, String>>(row.blob(0)).ok());
        let late = || {
            Status::unavailable("detection did not answer in time; see the collector's log, and try again")
        };
        answer.ok_or_else(late)?.map_err(Status::invalid_argument)
    }
}

#[tonic::async_trait]
impl v1::admin_server::Admin for Service {
    async fn order(&self, request: Request<v1::Json>) -> Result<Response<v1::Json>, Status> {
        let unknown =
            |error| Status::invalid_argument(format!("this collector does not know that order: {error}"));
        let task = Task::Order(serde_json::from_slice(&request.get_ref().document).map_err(unknown)?);
        let id = self.0.store.call(move |store| store.write(|sql| post(sql, &task))).await?;
        Ok(Response::new(v1::Json { document: to_json(&self.wait_for_answer(id).await?).into() }))
    }

    async fn retire(&self, request: Request<v1::RetireRequest>) -> Result<Response<v1::Empty>, Status> {
        let v1::RetireRequest { host, revoke } = request.into_inner();
        let host = self.0.store.call(move |store| store.read(|sql| find_host(sql, &host))).await??.id;
        let retire = move |sql: &mut dyn Sql| {
            let state = if revoke { "revoked" } else { "retired" };
            sql.execute(
                "UPDATE hosts SET state = $2 WHERE id = $1 AND state <> 'revoked'",
                params![host, state],
            )?;
            post(sql, &Task::Retire(host))
        };
        // The task stays until it is done, so there is no need to wait for it.
        self.0.store.call(move |store| store.write(retire)).await?;
        Ok(Response::new(v1::Empty {}))
    }

    async fn direct(&self, request: Request<v1::DirectRequest>) -> Result<Response<v1::Directed>, Status> {
        let v1::DirectRequest { filter, directive } = request.into_inner();
        let filter = Filter::parse(filter.as_ref())?;
        let directive = directive.and_then(v1::Directive::into_model);
        let document = to_json(
            &directive
                .ok_or_else(|| Status::invalid_argument("this collector does not know that request"))?,
        );
        let direct = move |store: &crate::Store| {
            let hosts = store.read(|sql| list_hosts(sql, &filter, Wanted::default()))?;
            let (connected, others): (Vec<_>, Vec<_>) =
                hosts.into_iter().partition(|(_, host)| host.state == "connected");
            let rows: Vec<_> =
                connected.iter().flat_map(|(id, _)| *params![*id, now_ms(), &document[..]]).collect();
            store.write(|sql| sql.insert_new("directives", &["host", "made", "document"], &rows))?;
            let names = |hosts: Vec<(i64, v1::Host)>| hosts.into_iter().map(|(_, host)| host.name).collect();
            Ok(v1::Directed { asked: names(connected), not_connected: names(others) })
        };
        Ok(Response::new(self.0.store.call(direct).await?))
    }

    async fn token(&self, request: Request<v1::TokenRequest>) -> Result<Response<v1::TokenText>, Status> {
        let v1::TokenRequest { role, rotate } = request.into_inner();
        let role = Role::ALL.into_iter().find(|known| known.name() == role);
        let role =
            role.ok_or_else(|| Status::invalid_argument("the tokens are join, reader and operator"))?;
        let shared = self.0.clone();
        let token = self.0.store.call(move |store| {
            let Some(tokens) = shared.access.tokens() else { return Ok(None) };
            if rotate {
                tokens.rotate(store, role)?
            } else {
                tokens.refresh(store)?
            }
            Ok(Some(tokens.get(role).reveal()))
        });
        let open = || {
            Status::failed_precondition(
                "on loopback a collector uses no tokens, unless it is started with --tls",
            )
        };
        Ok(Response::new(v1::TokenText { token: token.await?.ok_or_else(open)? }))
    }
}
