BEGIN TRANSACTION;
CREATE TABLE rb_members (
	group_id TEXT NOT NULL, 
	member_id TEXT NOT NULL, 
	reports BIGINT NOT NULL, 
	evict_at BIGINT, 
	payload BLOB NOT NULL, 
	PRIMARY KEY (group_id, member_id)
);
CREATE TABLE rb_tags (
	task_id TEXT NOT NULL, 
	tag TEXT NOT NULL, 
	created_at BIGINT NOT NULL, 
	PRIMARY KEY (task_id, tag)
);
INSERT INTO "rb_tags" VALUES('t','a:1',1767323045000000);
INSERT INTO "rb_tags" VALUES('t','é',1767323045000000);
CREATE TABLE rb_tasks (
	task_id TEXT NOT NULL, 
	state TEXT NOT NULL, 
	name TEXT, 
	created_at BIGINT NOT NULL, 
	started_at BIGINT, 
	updated_at BIGINT NOT NULL, 
	expires_at BIGINT, 
	evict_at BIGINT, 
	first_token BIGINT NOT NULL, 
	token BIGINT NOT NULL, 
	facts_first_token BIGINT, 
	tags TEXT, 
	run_started_at BIGINT, 
	facts_token BIGINT, 
	worker TEXT, 
	queue TEXT, 
	attempt INTEGER, 
	error_type TEXT, 
	payload BLOB NOT NULL, 
	PRIMARY KEY (task_id)
);
INSERT INTO "rb_tasks" VALUES('t','FAILURE',NULL,1767323045000000,1767323045000000,1767323048000000,NULL,NULL,5177153163533747548,6202131253256375382,5177153163533747548,'["a:1", "\u00e9"]',1767323047000000,6202131253256375382,'w','é',2,'KeyError',X'726231206D73677061636B202D206572726F722035380A85A66D6F64756C65A86275696C74696E73A474797065A84B65794572726F72A76D657373616765A0A46172677390AA6174747269627574657380');
CREATE INDEX ix_created_rb_tasks ON rb_tasks (created_at);
CREATE INDEX ix_evict_rb_tasks ON rb_tasks (evict_at);
CREATE INDEX ix_name_rb_tasks ON rb_tasks (name, created_at) WHERE name IS NOT NULL;
CREATE INDEX ix_state_rb_tasks ON rb_tasks (state, created_at);
CREATE INDEX ix_worker_rb_tasks ON rb_tasks (worker, created_at) WHERE worker IS NOT NULL;
CREATE INDEX ix_queue_rb_tasks ON rb_tasks (queue, created_at) WHERE queue IS NOT NULL;
CREATE INDEX ix_error_rb_tasks ON rb_tasks ((coalesce(error_type, ' ')), created_at) WHERE state = 'FAILURE';
CREATE INDEX ix_evict_rb_members ON rb_members (evict_at);
CREATE INDEX ix_tag_rb_tags ON rb_tags (tag, created_at, task_id);
CREATE TRIGGER rb_tags_ends AFTER DELETE ON rb_tasks BEGIN DELETE FROM rb_tags WHERE task_id = OLD.task_id; END;
COMMIT;
